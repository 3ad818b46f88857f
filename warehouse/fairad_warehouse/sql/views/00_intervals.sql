-- The two-sided 95% normal quantile with Bonferroni's correction for `claim_count` claims.
-- Abramowitz and Stegun, 26.2.23; the error is below 0.00045.
CREATE MACRO get_critical_value(claim_count) AS [
    t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    FOR t IN [sqrt(2 * ln(40 * claim_count))]
][1];

-- A limit of Wilson's interval: the root of (proportion − x)² = scale · x · (1 − x), below it if `direction` is −1.
CREATE MACRO compute_wilson_limit(proportion, scale, direction) AS
    (2 * proportion + scale + direction * try(sqrt(scale * scale + 4 * scale * proportion * (1 - proportion))))
        / (2 + 2 * scale);

-- Widen the limit of an AUROC's 95% score interval, so that `claim_count` such intervals hold simultaneously.
-- The distance from `auroc` to `ci_limit` gives the effective sample size.
CREATE MACRO adjust_auroc_limit(auroc, ci_limit, claim_count) AS if(
    ci_limit > 0 AND ci_limit < 1,
    compute_wilson_limit(
        auroc,
        pow((ci_limit - auroc) * get_critical_value(claim_count) / get_critical_value(1), 2) / (ci_limit * (1 - ci_limit)),
        sign(ci_limit - auroc)
    ),
    ci_limit
);
