-- The tables whose rows have changed since they were loaded. Only a database file can have any, and redefines this view.
CREATE VIEW edited_tables AS
SELECT NULL::VARCHAR AS table_name, NULL::VARCHAR AS owner_id WHERE false;
