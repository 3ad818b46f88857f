-- study: inspection, calibration
-- reads: other runs
-- holds: No audit links a test image to a fit or validation image. Warns of links between fit and validation, between folds or within the test partition, and of a split without near-duplicate grouping.
-- why: A model that is tested on a part that it was fitted on is tested on memorization, and views that count as separate parts make every interval too narrow.
-- fix: On a failure, retire the run. Write the groups with `fairad audit DATA --out groups.csv`, then run with --groups groups.csv, and with --drop-leaks if the given split leaks. If the contact sheet shows that the links are false, audit again with a higher --set audit.margin.
WITH datasets AS (
    SELECT run_id,
        left(sha256(string_agg(concat(path, chr(9), content_sha256), chr(10) ORDER BY path)), 16) AS contents,
        count(given_group) > 0 AS has_groups,
        list(content_sha256) AS content_hashes
    FROM dataset_images
    GROUP BY run_id
),
audited_datasets AS (FROM datasets SEMI JOIN audits USING (contents)),
assigned_images AS (
    SELECT run_id, path, content_sha256, group_id, coalesce('fold ' || fold, partition) AS partition
    FROM split_manifest
    JOIN inspection_runs USING (run_id)
    LEFT JOIN (FROM fold_images WHERE role = 'scored') USING (fit_id, path)
    WHERE split_manifest.partition <> 'spare'
),
-- An audit of exactly these files takes precedence. Without one, other audits apply to the files that they include.
linked_images AS (
    SELECT run_id, contents, part, path, partition, group_id
    FROM assigned_images
    JOIN audited_datasets USING (run_id)
    JOIN audit_links USING (contents, path)
    UNION ALL
    SELECT run_id, contents, part, assigned_images.path, partition, group_id
    FROM assigned_images
    JOIN audit_links USING (content_sha256)
    ANTI JOIN audited_datasets USING (run_id)
),
violating_groups AS (
    SELECT run_id,
        list(path ORDER BY partition, group_id, path) AS paths,
        min(partition) AS first_partition,
        max(partition) AS last_partition,
        bool_or(partition = 'test') AND first_partition <> last_partition AS leaks_into_test
    FROM linked_images
    GROUP BY run_id, contents, part
    HAVING first_partition <> last_partition OR (first_partition = 'test' AND min(group_id) <> max(group_id))
)
SELECT run_id, if(leaks_into_test, 'fail', 'warn'), unnest(paths),
    concat('the audit links ', paths[1], ' (', first_partition, ') with ', paths[-1], ' (', last_partition, ')')
FROM violating_groups
UNION ALL
SELECT run_id, 'warn', NULL, 'the images were split without linking near-duplicates into groups'
FROM inspection_runs
JOIN datasets USING (run_id)
JOIN format_capabilities USING (run_id)
WHERE unlinked OR (NOT has_near_duplicate_grouping AND drawn_test AND NOT has_groups)
UNION ALL
SELECT run_id, 'n/a', NULL, 'these images have not been audited'
FROM inspection_runs
ANTI JOIN audited_datasets USING (run_id)
ANTI JOIN linked_images USING (run_id)
ANTI JOIN (FROM datasets SEMI JOIN audited_images ON list_has_all(image_hashes, content_hashes)) USING (run_id)
