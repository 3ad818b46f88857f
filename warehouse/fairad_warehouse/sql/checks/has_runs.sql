-- study: warehouse
-- reads: other runs
-- holds: There is at least one run to validate.
-- why: A gate that passes an empty directory would pass a mistyped path.
-- fix: Check --warehouse, or create a run with `fairad run`.
SELECT 'warehouse', 'fail', NULL::VARCHAR, 'there are no current runs'
WHERE NOT EXISTS (FROM gated_runs)
