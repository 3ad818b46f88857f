-- study: any
-- holds: Every table of the run and of its fit matches its recorded hash and its schema. Maps and models have their recorded size, and with `--deep` their recorded hash. Only a retired run may lack them, after `fairad prune`, which is a warning. In `warehouse.duckdb`, no row has been edited.
-- why: The files have changed, or have been deleted, since the run wrote them.
-- fix: Pruned files need no action. For any other, restore the run's directory from a backup, or retire the run and run it again.
SELECT run_id, 'fail', NULL::VARCHAR, problem FROM load_errors WHERE kind <> 'foreign'
UNION ALL
SELECT run_id, 'fail', NULL, concat(file, CASE
    WHEN found_bytes IS NULL THEN if(EXISTS (FROM bundle), ' is missing, or was damaged before bundling', ' is missing')
    WHEN found_bytes <> bytes THEN concat(' has ', found_bytes, ' bytes, not ', bytes)
    ELSE ' does not match its recorded hash'
END)
FROM files
ANTI JOIN stored_problems USING (owner_id, file)
ANTI JOIN pruned_files USING (run_id, owner_id, file)
WHERE found_bytes IS DISTINCT FROM bytes OR found_sha256 <> sha256
UNION ALL
SELECT run_id, 'warn', NULL, concat('the run is retired, and fairad prune has deleted ', count(*), ' of its weight and map files')
FROM pruned_files
GROUP BY run_id
UNION ALL
SELECT run_id, 'attested', NULL, concat('files that the bundle omits, and that matched their hashes when it was written: ', count(*))
FROM files
WHERE found_bytes IS NOT NULL AND found_sha256 IS NULL AND EXISTS (FROM bundle)
GROUP BY run_id
UNION ALL
SELECT DISTINCT run_id, 'fail', NULL, concat('the table ', table_name, ' was edited in this database file')
FROM edited_tables
JOIN run_directories ON edited_tables.owner_id IN (run_directories.owner_id, 'warehouse')
