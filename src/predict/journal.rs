//! The file beside the output that records a job's fingerprint and each answer, as JSON Lines.
//!
//! An output that is written whole also has its hash recorded, each time that it is finished.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Serialize, de::DeserializeOwned};

use super::fingerprint::Fingerprint;
use super::task::Answer;

/// How often, and how far apart, the lock is tried. The ranks of a killed job take a moment to exit.
const LOCK_TRIES: (u32, Duration) = (30, Duration::from_millis(100));

/// The start of a line that has the hash of a finished output.
const FINISHED: &str = "{\"finished\":";

/// A locked journal. Its answers are read to their end before any is added.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    /// The reader of the earlier answers, until they end.
    earlier: Option<BufReader<File>>,
    /// The bytes that have been read and are whole.
    length: u64,
    fingerprint: Option<Fingerprint>,
    has_answers: bool,
}

impl Journal {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().append(true).create(true).open(&path)?;
        for tries in 1.. {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if tries < LOCK_TRIES.0 => {
                    thread::sleep(LOCK_TRIES.1)
                }
                Err(TryLockError::WouldBlock) => {
                    bail!(
                        "another `ft generate` is writing it; wait for that, or name another file"
                    )
                }
                // Some network file systems have no locks, which is no reason to refuse them.
                Ok(()) | Err(TryLockError::Error(_)) => break,
            }
        }
        let mut journal = Self {
            earlier: Some(BufReader::new(File::open(&path)?)),
            path,
            file,
            length: 0,
            fingerprint: None,
            has_answers: true,
        };
        journal.fingerprint = journal.read()?;
        journal.has_answers = journal.length < journal.file.metadata()?.len();
        Ok(journal)
    }

    pub fn has_answers(&self) -> bool {
        self.has_answers
    }

    /// The fingerprint of the job that wrote the earlier answers, if there are any.
    pub fn fingerprint(&self) -> Option<&Fingerprint> {
        self.fingerprint.as_ref().filter(|_| self.has_answers)
    }

    /// Discards the earlier answers.
    pub fn restart(&mut self, fingerprint: &Fingerprint) -> io::Result<()> {
        (self.earlier, self.has_answers) = (None, false);
        self.file.set_len(0)?;
        self.write(fingerprint)
    }

    /// The next of the earlier answers, with the hash of its row.
    pub fn earlier_answer(&mut self) -> io::Result<Option<(u64, Answer)>> {
        self.read()
    }

    pub fn append(&mut self, row_hash: u64, answer: &Answer) -> io::Result<()> {
        self.has_answers = true;
        self.write(&(row_hash, answer))
    }

    /// Records the hash of the output, before it gets its name.
    pub fn finish(&mut self, hash: u64) -> io::Result<()> {
        writeln!(self.file, "{FINISHED}{hash}}}")
    }

    /// Whether the job has finished an output that had this hash.
    pub fn has_finished(&self, hash: u64) -> io::Result<bool> {
        let wanted = format!("{FINISHED}{hash}}}");
        for line in BufReader::new(File::open(&self.path)?).split(b'\n') {
            if line? == wanted.as_bytes() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads a line. The first that is torn ends the journal, and is cut off.
    fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(earlier) = &mut self.earlier else {
            return Ok(None);
        };
        let mut line = Vec::new();
        earlier.read_until(b'\n', &mut line)?;
        while line.starts_with(FINISHED.as_bytes()) && line.ends_with(b"}\n") {
            self.length += line.len() as u64;
            line.clear();
            earlier.read_until(b'\n', &mut line)?;
        }
        let whole = line.strip_suffix(b"\n");
        let value = whole.and_then(|line| serde_json::from_slice(line).ok());
        if value.is_some() {
            self.length += line.len() as u64;
        } else {
            self.earlier = None;
            self.file.set_len(self.length)?;
        }
        Ok(value)
    }

    /// Writes a line with no buffer, so that the journal is never behind the output.
    fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        (self.file).write_all((serde_json::to_string(value)? + "\n").as_bytes())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !self.has_answers {
            let _ = fs::remove_file(&self.path);
        }
    }
}
