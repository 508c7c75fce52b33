//! One line of a health check.

use anyhow::Result;

pub struct Finding {
    pub subject: String,
    /// What was found, or why training here would go wrong.
    pub result: Result<String>,
}
