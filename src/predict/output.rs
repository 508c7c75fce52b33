//! Claims the output file, so that only the job that began it goes on writing it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use xxhash_rust::xxh3::Xxh3;

use super::columns::Columns;
use super::fingerprint::Fingerprint;
use super::input::InputRow;
use super::journal::Journal;
use super::overlay::Overlay;
use super::table::{TableFormat, TableWriter};
use super::task::Answer;
use ft_config::BadConfig;
use ft_data::source::DataSource;

const REMEDY: &str = "name another file, or add --overwrite to start again";

/// The right to write an output file. Nothing in the file changes before [`Self::open`].
pub(super) struct OutputClaim {
    path: PathBuf,
    pub format: TableFormat,
    journal: Journal,
    /// The job's fingerprint, unless the journal has it already and its answers stand.
    restart: Option<Fingerprint>,
    /// The hash of the finished file that is there, if its format cannot be added to.
    replaced: Option<u64>,
}

impl OutputClaim {
    pub fn new(
        path: &Path,
        overwrite: bool,
        source: &DataSource,
        fingerprint: Fingerprint,
    ) -> Result<Self> {
        let (name, format) = (path.display(), TableFormat::of(path)?);
        if let Ok(own) = path.metadata() {
            ensure!(own.is_file(), "--output {name} is not a file; name one");
            let is_same = |it: fs::Metadata| (it.dev(), it.ino()) == (own.dev(), own.ino());
            ensure!(
                !(source.local_files()).any(|file| file.metadata().is_ok_and(is_same)),
                "--output {name} is also the input, or a part of it; name another file"
            );
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        let journal = (fs::create_dir_all(folder).map_err(Error::from))
            .and_then(|()| Journal::open(hidden(path, "journal")))
            .with_context(|| format!("cannot write {name}"))?;
        // Whoever removes the output is done with its answers.
        let is_begun = path.exists() || hidden(path, "partial").exists();
        let goes_on = match journal.fingerprint().filter(|_| is_begun) {
            _ if overwrite => false,
            None if has_contents(path) => bail!("{name} exists; {REMEDY}"),
            None => false,
            Some(earlier) => {
                let changed = fingerprint.differences(earlier).join(", ");
                ensure!(
                    changed.is_empty(),
                    "{name} has the answers of another job, which differed in {changed}; {REMEDY}"
                );
                true
            }
        };
        let replaced = match goes_on && !format.has_lines() {
            true => hash_of(path).with_context(|| format!("cannot read {name}"))?,
            false => None,
        };
        if let Some(hash) = replaced {
            ensure!(
                journal.has_finished(hash)?,
                "{name} has changed since the answers were written; {REMEDY}"
            );
        }
        Ok(Self {
            replaced,
            path: path.into(),
            format,
            journal,
            restart: (!goes_on).then_some(fingerprint),
        })
    }

    pub fn open(mut self, columns: &Columns) -> Result<OutputFile<'_>> {
        let (path, format) = (self.path.clone(), self.format);
        let open = || {
            if let Some(fingerprint) = &self.restart {
                match (path.exists(), format.has_lines()) {
                    (true, true) => fs::write(&path, "")?,
                    (true, false) => fs::remove_file(&path)?,
                    (false, _) => {}
                }
                self.journal.restart(fingerprint)?;
            }
            // A format that cannot be read until it is finished gets its name only then.
            let partial = (!format.has_lines()).then(|| hidden(&path, "partial"));
            if let Some(partial) = &partial {
                fs::write(partial, "")?;
            }
            let file = Overlay::open(partial.as_ref().unwrap_or(&path))?;
            let differs = file.differs.clone();
            anyhow::Ok(OutputFile {
                table: TableWriter::new(format, columns, file)?,
                place: OutputPlace {
                    path: self.path,
                    partial,
                    replaced: self.replaced,
                    differs,
                    journal: self.journal,
                },
            })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// An output file that is being written. Every row is written, from the first.
pub(super) struct OutputFile<'c> {
    table: TableWriter<'c, Overlay>,
    place: OutputPlace,
}

struct OutputPlace {
    path: PathBuf,
    /// Where the file is until it is finished, if not at `path`.
    partial: Option<PathBuf>,
    replaced: Option<u64>,
    differs: Arc<AtomicBool>,
    journal: Journal,
}

impl OutputFile<'_> {
    /// The answer that an earlier run gave to the next row, which is `None` past the input's end.
    pub fn earlier_answer(&mut self, row: Option<&InputRow>) -> Result<Option<Answer>> {
        let Some((hash, answer)) = self.place.journal.earlier_answer()? else {
            return Ok(None);
        };
        let change = match row {
            Some(row) if row.hash() == hash => return Ok(Some(answer)),
            Some(row) => format!("whose row {} was different", row.number + 1),
            None => "which had more rows".into(),
        };
        let name = self.place.path.display();
        let refusal = anyhow!("{name} has the answers to another input, {change}; {REMEDY}");
        Err(BadConfig::mark(refusal))
    }

    /// Writes a row with its [`Self::earlier_answer`].
    pub fn rewrite(&mut self, row: InputRow, answer: &Answer) -> Result<()> {
        (self.table.write(row, &answer.cells)).map_err(|error| self.place.explain(error))
    }

    pub fn write(&mut self, row: InputRow, answer: &Answer) -> Result<()> {
        let kept = self.place.journal.append(row.hash(), answer);
        kept.map_err(|error| self.place.explain(error.into()))?;
        self.rewrite(row, answer)
    }

    pub fn flush(&mut self) -> Result<()> {
        (self.table.flush()).map_err(|error| self.place.explain(error))
    }

    /// Completes the file, and returns the number of cells that were kept from being formulas.
    pub fn finish(self) -> Result<u64> {
        let Self { table, mut place } = self;
        let formulas = table.formulas;
        let finished = table.finish().and_then(|file| {
            file.finish()?;
            place.publish()?;
            Ok(formulas)
        });
        finished.map_err(|error| place.explain(error))
    }
}

impl OutputPlace {
    /// Gives a finished file its name, unless the same file is there already.
    fn publish(&mut self) -> Result<()> {
        let Some(partial) = &self.partial else {
            return Ok(());
        };
        let present = hash_of(&self.path)?;
        ensure!(
            present.is_none() || present == self.replaced,
            "another program has written it"
        );
        if let Some(hash) = hash_of(partial)?.filter(|&hash| Some(hash) != present) {
            self.journal.finish(hash)?;
            if let Ok(old) = self.path.metadata() {
                fs::set_permissions(partial, old.permissions())?;
            }
            fs::rename(partial, &self.path)?;
        }
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        let name = self.path.display();
        match self.differs.load(Ordering::Relaxed) {
            true => BadConfig::mark(anyhow!(
                "{name} or the input has changed since the answers were written; {REMEDY}"
            )),
            false => error.context(format!("cannot write {name}")),
        }
    }
}

impl Drop for OutputPlace {
    /// A job that answered no row leaves no file, and a finished output has no partial file beside it.
    fn drop(&mut self) {
        if !self.journal.has_answers() || self.replaced.is_some() {
            let _ = fs::remove_file(self.partial.as_ref().unwrap_or(&self.path));
        }
    }
}

fn has_contents(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

/// The hash of a file, unless it is missing or empty.
fn hash_of(path: &Path) -> io::Result<Option<u64>> {
    if !has_contents(path) {
        return Ok(None);
    }
    let (mut file, mut hasher) = (BufReader::new(File::open(path)?), Xxh3::new());
    while let length @ 1.. = file.fill_buf()?.len() {
        hasher.update(file.buffer());
        file.consume(length);
    }
    Ok(Some(hasher.digest()))
}

/// The path `.NAME.extension` beside the file `NAME`.
fn hidden(path: &Path, extension: &str) -> PathBuf {
    let own = path.file_name().unwrap_or_default();
    let parts = [".".as_ref(), own, ".".as_ref(), extension.as_ref()];
    path.with_file_name(OsString::from_iter(parts))
}
