//! libFuzzer's program, for the parser that `TESSERA_PARSER` names. `./dev fuzz` builds and runs it.
#![no_main]

use std::sync::LazyLock;

use tessera_fuzz::{PARSERS, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let name = std::env::var("TESSERA_PARSER").expect("TESSERA_PARSER is set");
    PARSERS.into_iter().find(|(known, _)| *known == name).expect("TESSERA_PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    PARSER(input);
});
