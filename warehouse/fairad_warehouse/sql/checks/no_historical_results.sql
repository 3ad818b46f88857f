-- study: any
-- holds: No summary contains a row from an unversioned or foreign run.
-- why: Results from another protocol or run would be attributed to this run.
-- fix: Move the directory back to where it was published, or retire the run and run it again.
SELECT run_id, 'fail', NULL::VARCHAR, problem FROM load_errors WHERE kind = 'foreign'
