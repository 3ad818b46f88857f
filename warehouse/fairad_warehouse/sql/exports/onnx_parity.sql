-- study: export
-- holds: On every replayed image, the ONNX score is within 1e-4 of the model's, the verdict is the same, and the map differs by at most 5% of its peak.
-- why: An ONNX file with different outputs is not the model that was validated.
-- fix: For a custom detector, make `to_onnx` compute what `score` computes. If an image scores exactly at the threshold, move it slightly with --threshold. --no-onnx exports without the file.
SELECT run_id, 'fail', path, format('{} scores {:.7g} in ONNX Runtime, and {:.7g} in fairad', path, onnx_score, score)
FROM parity
WHERE (abs(onnx_score - score) <= 1e-4 * greatest(abs(score), least(abs(threshold), 1))) IS NOT TRUE
UNION ALL
SELECT run_id, 'fail', path,
    format('the verdict on {} flips: it scores {:.9g}, at a threshold of {:.9g}', path, score, threshold)
FROM parity
WHERE onnx_is_anomalous IS DISTINCT FROM score > threshold
UNION ALL
SELECT run_id, 'fail', path, format('the map of {} differs by {:.2g}% of its peak', path, 100 * map_change)
FROM parity
WHERE NOT map_change BETWEEN 0 AND 0.05
UNION ALL
SELECT NULL, 'fail', NULL, 'no image was replayed' FROM parity HAVING count(*) = 0
