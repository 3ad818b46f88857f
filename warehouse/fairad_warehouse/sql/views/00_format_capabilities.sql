-- What the storage format of each run records. Checks read these columns, never a format number.
-- They are NULL for a run whose metadata is unreadable. As in the reader, only format 1 is exempt from anything.
CREATE VIEW format_capabilities AS
SELECT run_id,
    -- Inspection and calibration
    format_version <> 1 AS has_ledger,
    format_version <> 1 AS has_fit_identity,  -- a fit of format 1 shares the identity of its run
    format_version <> 1 AS has_image_statistics,  -- the table good_looks
    format_version <> 1 AS has_image_metadata_digest,  -- evidence.image_facts
    format_version <> 1 AS has_near_duplicate_grouping,
    format_version <> 1 AS has_single_image_maps,  -- scores.map_change_alone
    format_version <> 1 AS has_extended_pixel_metrics,  -- AUPRO at 5% FPR, SegF1, the oracle F1 and sPRO
    format_version <> 1 AS has_comparable_aupimo_engine,
    -- Class split
    format_version <> 1 AS has_sample_groups,
    format_version <> 1 AS has_sample_digest,  -- evidence.samples
    -- Classification
    format_version <> 1 AS has_split_digests,  -- evidence.links and evidence.splits
    format_version <> 1 AS has_imprecise_date_metrics  -- format 1 pooled precisely and imprecisely dated records
FROM published;
