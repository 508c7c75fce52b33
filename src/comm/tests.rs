//! The coordinator and the collectives, with ranks on threads.
