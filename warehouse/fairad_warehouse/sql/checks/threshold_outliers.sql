-- study: inspection, calibration
-- holds: Advice only: the threshold is not determined by outliers among the held-out scores.
-- why: One anomalous image that is labeled normal raises the threshold, and defects below it then escape.
-- fix: Inspect these images. If one is anomalous, exclude it with --skip and run again; a normal one must stay, or the promise no longer holds.
WITH fences AS (
    SELECT fit_id, 4 * quantile_cont(score, 0.75) - 3 * quantile_cont(score, 0.25) AS fence  -- Tukey's outer fence
    FROM held_out_scores
    GROUP BY fit_id
),
inliers AS (
    SELECT fit_id, fence, max(score) AS max_inlier_score
    FROM held_out_scores
    JOIN fences USING (fit_id)
    WHERE score <= fence
    GROUP BY ALL
)
SELECT run_id, 'warn', path, format(
    '{} scores {:.3g} and raises the threshold to {:.3g}; without outliers, the highest score is {:.3g}',
    path, score, threshold, max_inlier_score
)
FROM inspection_runs
JOIN inliers USING (fit_id)
JOIN held_out_scores USING (fit_id)
WHERE score > fence AND threshold > greatest(fence, max_inlier_score + 0.1 * abs(max_inlier_score))
UNION ALL
SELECT run_id, 'n/a', NULL, 'this run computed no threshold' FROM inspection_runs WHERE frozen OR threshold IS NULL
