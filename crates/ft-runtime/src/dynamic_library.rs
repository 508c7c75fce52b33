//! Looks up a C library's functions at run time, so that the binary starts where it is absent.

/// Declares a struct of function pointers, with a `load` that opens a library and finds each by its
/// name. The signatures must be those of the library's header.
macro_rules! dynamic_library {
    ($api:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        // Tests check the signatures of functions that only a build with CUDA calls.
        #[cfg_attr(test, allow(dead_code))]
        #[allow(non_snake_case)]
        pub(super) struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $api {
            /// Each function's name, and the Rust types of its result and its arguments.
            #[cfg(test)]
            #[allow(dead_code)]
            pub const SIGNATURES: &[(&str, &str, &[&str])] =
                &[$((stringify!($name), stringify!($result), &[$(stringify!($argument)),*]),)*];

            pub fn load(path: &std::path::Path) -> anyhow::Result<Self> {
                // SAFETY: NVIDIA's libraries are sound to load, this one is never unloaded, and the
                // signatures are those of its header.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(path)?));
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}
pub(crate) use dynamic_library;
