-- Both the run and the file's owner must be retired and have a pruning decision, so such a decision excuses nothing
-- that is in use.
/** One row per run and file of weights or maps that `fairad prune` has deleted.
@inherit runs(run_id)
@column owner_id The id of the run or the fit whose directory had the file.
@column file The file's path, relative to that directory.
@column bytes The file's recorded size, in bytes.
*/
CREATE VIEW pruned_files AS
WITH pruned_ids AS (
    SELECT id
    FROM (SELECT kind, unnest([run_id, fit_id]) AS id FROM decisions)
    GROUP BY id
    HAVING bool_or(kind = 'retirement') AND bool_or(kind = 'pruning')
)
SELECT run_id, owner_id, file, bytes
FROM files
WHERE found_bytes IS NULL
    AND regexp_full_match(file, '(model|held_out|maps|masks)/.+|classifier\.safetensors')
    AND run_id IN (FROM pruned_ids)
    AND owner_id IN (FROM pruned_ids);
