//! Redirects NCCL's log, which is the only record of the transports that it chooses.
#![allow(unsafe_code)]

use std::{env, ffi::OsStr, path::Path};

/// Makes NCCL log how it connects the ranks to this file. Call it before the process first uses NCCL.
pub fn log_nccl_to(file: &Path) {
    for (name, value) in [
        ("NCCL_DEBUG", OsStr::new("INFO")),
        ("NCCL_DEBUG_SUBSYS", OsStr::new("INIT,NET")),
        ("NCCL_DEBUG_FILE", file.as_os_str()),
    ] {
        // SAFETY: Rust's own readers of the environment hold a lock, and NCCL has no thread yet.
        unsafe { env::set_var(name, value) };
    }
}
