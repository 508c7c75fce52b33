//! Writes a file of which a start may already be there.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A writer that compares what it is given with the bytes that its file has, and appends the rest.
/// A file that holds anything else is left as it is.
pub(super) struct Overlay {
    file: File,
    position: u64,
    /// The length of the file's start that must match. Only NULs follow it.
    kept: u64,
    /// Set when the file differs, since the writers above this one wrap its errors.
    pub differs: Arc<AtomicBool>,
}

impl Overlay {
    /// NULs at the file's end are dropped, since a power cut leaves them in place of unwritten bytes.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(path)?;
        Ok(Self {
            kept: length_without_nuls(&file)?,
            file,
            position: 0,
            differs: Arc::default(),
        })
    }

    /// Fails if the file goes on past what was written.
    pub fn finish(self) -> io::Result<()> {
        if self.position < self.kept {
            return Err(self.difference());
        }
        if self.file.metadata()?.len() > self.position {
            self.file.set_len(self.position)?;
        }
        self.file.sync_data()
    }

    fn difference(&self) -> io::Error {
        self.differs.store(true, Ordering::Relaxed);
        io::Error::other("the file has other contents")
    }
}

impl Write for Overlay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.differs.load(Ordering::Relaxed) {
            return Err(self.difference());
        }
        let written = if self.position < self.kept {
            let mut old = vec![0; bytes.len().min((self.kept - self.position) as usize)];
            self.file.read_exact_at(&mut old, self.position)?;
            if !bytes.starts_with(&old) {
                return Err(self.difference());
            }
            old.len()
        } else {
            if self.position == self.kept {
                self.file.set_len(self.kept)?;
            }
            self.file.write_at(bytes, self.position)?
        };
        self.position += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The offset after the file's last byte that is not NUL.
fn length_without_nuls(file: &File) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    while end > 0 {
        let start = end.saturating_sub(64 << 10);
        let mut block = vec![0; (end - start) as usize];
        file.read_exact_at(&mut block, start)?;
        if let Some(at) = block.iter().rposition(|&byte| byte != 0) {
            return Ok(start + at as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const TEXT: &str = "one\ntwo\nthree\n";

    /// Whether writing [`TEXT`] over `old` succeeds, and what the file then holds.
    fn over(old: &str) -> (bool, String) {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        fs::write(&path, old).unwrap();
        let mut overlay = Overlay::open(&path).unwrap();
        let written = (TEXT.as_bytes().chunks(3)).try_for_each(|part| overlay.write_all(part));
        let is_done = written.and_then(|()| overlay.finish()).is_ok();
        (is_done, fs::read_to_string(path).unwrap())
    }

    #[test]
    fn any_start_is_completed_and_other_contents_are_left_alone() {
        for nuls in [0, 20].map(|count| "\0".repeat(count)) {
            for length in 0..=TEXT.len() {
                assert_eq!(
                    over(&(TEXT[..length].to_owned() + &nuls)),
                    (true, TEXT.into())
                );
            }
            for other in ["notes", "one\ntoo\n", "one\nnote", "one\ntwo\nthree\nnote"] {
                let other = other.to_owned() + &nuls;
                assert_eq!(over(&other), (false, other));
            }
        }
    }
}
