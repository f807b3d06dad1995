//! One program for all targets, so that there is one build. `FUZZ_TARGET` picks among them.
#![no_main]

mod properties;

use std::sync::LazyLock;

static CHECK: LazyLock<properties::Check> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let target = properties::TARGETS.iter().find(|(known, _)| *known == name);
    target.expect("FUZZ_TARGET names a file in fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHECK(input);
});
