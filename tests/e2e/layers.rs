//! The modules of `src` depend on each other in one direction.

use regex::Regex;

use crate::support::{read_text, repository};

const ORDER: [&str; 18] = [
    "graph",
    "ops",
    "passes",
    "kernels",
    "comm",
    "backend",
    "nn",
    "models",
    "optim",
    "hub",
    "settings",
    "data",
    "checkpoint",
    "report",
    "train",
    "export",
    "launch",
    "cli",
];

#[test]
fn a_module_imports_only_those_before_it() {
    let import = Regex::new(r"crate::(\w+|\{[^;]*;)").unwrap();
    let first_segment = Regex::new(r"(?:^|[{,])\s*(\w+)(?:::|$)").unwrap();
    for (rank, module) in ORDER.iter().enumerate() {
        let files = glob::glob(
            repository(&format!("src/{module}/**/*.rs"))
                .to_str()
                .unwrap(),
        )
        .unwrap();
        let files: Vec<_> = files.map(Result::unwrap).collect();
        assert!(!files.is_empty(), "there is no {module}");
        let is_test = |file: &std::path::Path| {
            file.strip_prefix(repository("src"))
                .unwrap()
                .to_string_lossy()
                .contains("test")
        };
        for file in files.iter().filter(|file| !is_test(file)) {
            for paths in import.captures_iter(&read_text(file)) {
                for segment in first_segment.captures_iter(&paths[1]) {
                    assert!(
                        !ORDER[rank + 1..].contains(&&segment[1]),
                        "{} imports {}",
                        file.display(),
                        &segment[1]
                    );
                }
            }
        }
    }
}
