//! `porcupine-rs` needs `criterion` only for its benchmarks, but lists it as an ordinary dependency.
//! The workspace patches this empty crate in its place, which saves building fifteen others.
