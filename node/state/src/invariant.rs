//! The helper that the parts of the state use in their `check_invariants`.

/// Fails with `fault` unless the invariant holds.
pub fn ensure(holds: bool, fault: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| fault.into())
}
