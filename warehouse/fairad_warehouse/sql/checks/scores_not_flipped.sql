-- study: class_split
-- holds: Every score follows, with the scorer's own sign, from its distances or path lengths. A custom scorer's score equals its output.
-- why: Choosing the sign for each class uses the labels, and hides the inversions that the study measures.
-- fix: Retire the run and run it again.
SELECT DISTINCT run_id, 'fail', NULL::VARCHAR,
    concat('with ', held_out, ' held out, the scores of ', scorer, ' were flipped or altered')
FROM class_scores
WHERE (
    (density IS NULL) = (scorer <> 'lof')
    AND (nearest IS NULL) = (scorer NOT IN ('knn', 'lof'))
    AND CASE scorer
        WHEN 'knn' THEN basis >= 0 AND score >= basis * (1 - 1e-9)
        WHEN 'lof' THEN basis >= 0 AND is_close(score, basis * density)
        WHEN 'iforest' THEN basis >= 0 AND is_close(score, exp(-ln(2) * least(basis, 700)))
        ELSE score = basis
    END
) IS NOT TRUE
UNION ALL
SELECT run_id, 'n/a', NULL, 'nothing was scored' FROM class_split_studies WHERE leakage_only
