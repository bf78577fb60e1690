//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// A few cases, which are the same in every run.
pub fn seeded() -> Config {
    Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    }
}
