//! Refuses to ignore a local file that appears to hold more rows of a data set.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::conventions::infer_splits;
use super::file::{DataFile, FileFormat, stem_and_extension};
use super::tree::FileTree;

/// Fails if a file in `paths`, which are left out for the reason `why`, has the same columns as the
/// files that are `read`.
///
/// Hub repositories are not checked: they are laid out for `datasets`, which leaves out the same
/// files.
pub(super) fn check<'p>(
    tree: &FileTree,
    read: &[DataFile],
    paths: impl IntoIterator<Item = &'p String>,
    why: &str,
) -> Result<()> {
    let (FileTree::Folder(_), Some(first)) = (tree, read.first()) else {
        return Ok(());
    };
    let stems = BTreeSet::from_iter(read.iter().map(|file| stem_and_extension(&file.name).0));
    for path in paths {
        let Some(format) = FileFormat::of_file(path) else {
            continue;
        };
        let file = tree.file(path, format);
        let is_copy = stems.contains(stem_and_extension(&file.name).0);
        let is_note = format == FileFormat::Text && first.format != FileFormat::Text;
        ensure!(
            is_copy || is_note || !have_same_columns(first, &file),
            "{} has rows like those of {}, and would not be read, since {why}. Move it, or name \
             the files to read with a glob or `data_files`",
            file.name,
            first.name
        );
    }
    Ok(())
}

/// Whether a path names no split but `train`.
pub(super) fn may_be_for_training(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    infer_splits("", &[name.to_owned()]).contains_key("train")
}

/// Whether the first row of one file has all the columns of the other's.
fn have_same_columns(a: &DataFile, b: &DataFile) -> bool {
    let columns = |file: &DataFile| {
        let chunk = file.chunks(&[], false).ok()?.next()?.ok()?;
        let row = chunk.rows().flatten().find(|row| !row.is_empty())?;
        Some(BTreeSet::from_iter(
            row.fields.keys().map(|key| key.to_lowercase()),
        ))
    };
    (columns(b).zip(columns(a))).is_some_and(|(b, a)| a.is_subset(&b) || b.is_subset(&a))
}
