-- study: inspection, calibration
-- holds: Every annotation that was read belongs to exactly one image of the category, or to an image that was excluded.
-- why: An anomalous image whose annotation is lost counts as normal, and may be trained on.
-- fix: Check the output of `fairad scan`, then retire the run and run it again.
WITH counts AS (
    SELECT run_id,
        annotation_counts = 'null' AS is_unrecorded,
        try_cast(json_extract_string(annotation_counts, '$.read') AS BIGINT) AS read_count,
        try_cast(json_extract_string(annotation_counts, '$.matched') AS BIGINT) AS matched_count,
        try_cast(json_extract_string(annotation_counts, '$.excluded') AS BIGINT) AS excluded_count
    FROM published
    WHERE run_id IN (SELECT run_id FROM inspection_runs)
)
SELECT run_id, 'n/a', NULL, 'the run has no annotation counts' FROM counts WHERE is_unrecorded
UNION ALL
SELECT run_id, 'fail', NULL,
    concat(read_count, ' annotations were read, but ', matched_count, ' were matched and ', excluded_count, ' excluded')
FROM counts
WHERE NOT is_unrecorded AND NOT coalesce(read_count = matched_count + excluded_count, false)
