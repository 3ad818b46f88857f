-- study: class_split
-- holds: In each round, the scorers and a trained feature space were fitted on exactly the training samples of the other classes.
-- why: A class that was used in training is not an anomaly, so its AUROC is meaningless.
-- fix: Retire the run and run it again.
WITH learners AS (
    SELECT run_id, held_out, scorer AS learner FROM class_rounds
    UNION
    SELECT run_id, held_out, if(space = 'vae', 'vae', 'representation')
    FROM class_rounds
    JOIN class_split_studies USING (run_id)
    WHERE is_space_trained
),
training_samples AS (
    SELECT run_id, list({'sample': sample, 'label': label} ORDER BY sample) AS members
    FROM class_samples
    WHERE partition = 'train'
    GROUP BY run_id
),
normal_pools AS (
    SELECT run_id, held_out, len(pool) AS samples, sha256(array_to_string(pool, ',')) AS samples_digest
    FROM (
        SELECT run_id, held_out, [member.sample FOR member IN members IF member.label <> held_out] AS pool
        FROM (SELECT DISTINCT run_id, held_out FROM class_rounds)
        JOIN training_samples USING (run_id)
    )
)
SELECT run_id, 'fail', NULL::VARCHAR,
    concat('with ', held_out, ' held out, ', learner, ' was not fitted on exactly the normal pool')
FROM (FROM learners JOIN normal_pools USING (run_id, held_out)) AS expected
FULL JOIN class_fits AS actual USING (run_id, held_out, learner)
WHERE (expected.samples, expected.samples_digest) IS DISTINCT FROM (actual.samples, actual.samples_digest)
UNION ALL
SELECT DISTINCT scores.run_id, 'fail', NULL,
    concat('with ', held_out, ' held out, ', scorer, ' returned a neighbor outside the normal pool')
FROM class_scores AS scores
LEFT JOIN class_samples AS neighbor ON neighbor.run_id = scores.run_id AND neighbor.sample = nearest
WHERE scorer IN ('knn', 'lof') AND (label <> held_out AND partition = 'train') IS NOT TRUE
UNION ALL
SELECT run_id, 'n/a', NULL, 'nothing was fitted' FROM class_split_studies WHERE leakage_only
