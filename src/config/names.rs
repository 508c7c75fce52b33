//! Lists of keys are written as one string, with spaces between the names.

/// Whether `name` is one of the space-separated `names`.
pub(super) fn among(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|known| known == name)
}
