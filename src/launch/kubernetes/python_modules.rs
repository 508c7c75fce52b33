//! Finds the user's own Python files that a reward imports. It reads their `import` lines and runs
//! nothing, since the machine that submits a job may lack the job's packages.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;

/// `from MODULE import NAMES`, `import NAMES`, or a call that imports a module by its name.
static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    let names = r"\([^)]*\)|(?:[^\n#;\\]|\\\r?\n)+";
    let statement = format!(r"(?:\bfrom[ \t]+([\w.]+)[ \t]*)?\bimport\b[ \t]*({names})");
    let call = r#"\b(?:import_module|__import__)\(\s*['"]([\w.]+)['"]"#;
    Regex::new(&format!("{statement}|{call}")).expect("the pattern is valid")
});
static COMMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?m)(^|\s)#.*").expect("the pattern is valid"));

/// The folders in which Python looks before its installed packages.
pub(super) fn search_path() -> Vec<PathBuf> {
    let listed = env::var_os("PYTHONPATH").unwrap_or_default();
    let folders = [PathBuf::new()].into_iter();
    folders.chain(env::split_paths(&listed)).collect()
}

/// The files of `module` and of all that it imports from `roots`, each by its path below its root. It
/// is empty if the module is in none of them.
pub(super) fn files_of(module: &str, roots: &[PathBuf]) -> BTreeMap<PathBuf, PathBuf> {
    let mut files = BTreeMap::new();
    let mut pending = vec![PathBuf::from_iter(module.split('.'))];
    while let Some(module) = pending.pop() {
        // Importing a module runs its packages first.
        for place in module.ancestors().filter(|it| it.file_name().is_some()) {
            let places = [place.join("__init__.py"), place.with_extension("py")];
            let all = (roots.iter()).flat_map(|root| places.iter().map(|it| (it, root.join(it))));
            if let Some((place, file)) = all.into_iter().find(|(_, file)| file.is_file())
                && files.insert(place.clone(), file.clone()).is_none()
            {
                let source = fs::read(file).unwrap_or_default();
                pending.extend(imports(&String::from_utf8_lossy(&source), place));
            }
        }
    }
    files
}

/// The modules that the file at `place` may import. A name after `from` may be a module too.
fn imports(source: &str, place: &Path) -> Vec<PathBuf> {
    let path = |dotted: &str| PathBuf::from_iter(dotted.split('.'));
    let mut modules = Vec::new();
    for found in IMPORT.captures_iter(&COMMENT.replace_all(source, "$1")) {
        let [from, names, called] = [1, 2, 3].map(|it| found.get(it).map_or("", |it| it.as_str()));
        let package = match from.len() - from.trim_start_matches('.').len() {
            0 => Some(Path::new("")),
            dots => place.ancestors().nth(dots),
        };
        for name in names.split(',').chain([called]) {
            let mut words = name.split(|it: char| it.is_whitespace() || "()\\".contains(it));
            let name = words.find(|it| !it.is_empty()).map(path);
            modules.extend(
                package
                    .zip(name)
                    .map(|(it, name)| it.join(path(from)).join(name)),
            );
        }
    }
    modules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_import_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let main = "\u{feff}import os, plain as p  # import commented\r\n\
                    from pack.inner import (\n    leaf,  # a note, with (brackets)\n    name as other,\n)\n\
                    def f():\n    import lazy; importlib.import_module('named')\n\
                    from stars import *\nimport datasets, \\\n    continued\n";
        let needed = [
            ("here/continued.py", ""),
            ("here/lazy.py", "import main"),
            ("here/main.py", main),
            ("here/named.py", ""),
            ("path/pack/__init__.py", "from . import sibling"),
            ("path/pack/above.py", ""),
            ("path/pack/inner/leaf.py", "from ..above import thing"),
            ("path/pack/sibling.py", ""),
            ("here/plain.py", ""),
            ("here/stars.py", ""),
        ];
        let others = "here/commented.py here/datasets/make.py path/plain.py path/pack/unused.py";
        let others = others.split(' ').map(|name| (name, ""));
        for (name, source) in needed.into_iter().chain(others) {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, source).unwrap();
        }
        let roots = ["here", "path"].map(|it| folder.path().join(it));
        let expected = needed.map(|(name, _)| (name[5..].into(), folder.path().join(name)));
        assert_eq!(files_of("main", &roots), BTreeMap::from(expected));
        assert!(files_of("installed.module", &roots).is_empty());
    }
}
