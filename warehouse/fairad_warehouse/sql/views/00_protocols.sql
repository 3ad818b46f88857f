-- Whether the runs of a protocol evaluate the validation set, and so are not test results.
CREATE MACRO is_on_validation(protocol) AS coalesce(contains(protocol || '+', '+on_validation+'), false);
