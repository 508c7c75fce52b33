//! Runs the built binary in a scratch folder and reads what it leaves behind.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// XLA flags that skip LLVM's optimisation passes, which take most of a tiny run's time. XLA's own
/// passes still run.
pub const QUICK_TO_COMPILE: &str = "--xla_backend_optimization_level=0 \
    --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false";

/// A path below the repository's root.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path below `tests/fixtures`.
pub fn fixture(path: &str) -> PathBuf {
    repository("tests/fixtures").join(path)
}

/// The Python that has `scripts/requirements.txt` installed, for ignored tests.
pub fn python() -> Command {
    let python = std::env::var_os("FT_TEST_PYTHON")
        .expect("set FT_TEST_PYTHON to a Python that has scripts/requirements.txt installed");
    Command::new(python)
}

/// Whether `FT_TEST_MESHES=all` asks for every mesh, and not a sample.
pub fn tests_every_mesh() -> bool {
    std::env::var("FT_TEST_MESHES").is_ok_and(|meshes| meshes == "all")
}

/// A temporary working folder, removed on drop.
pub struct Sandbox {
    work: TempDir,
    /// An empty Hub cache, kept apart from the working folder; `None` when the Hub is allowed.
    offline_home: Option<TempDir>,
    /// Environment variables for every command.
    pub variables: Vec<(&'static str, &'static str)>,
}

impl Sandbox {
    /// A sandbox whose commands run offline, with an empty Hub cache and no token.
    pub fn offline() -> Self {
        Self {
            offline_home: Some(TempDir::new().unwrap()),
            ..Self::online()
        }
    }

    /// A sandbox whose commands keep the caller's Hub settings and cache, for ignored tests.
    pub fn online() -> Self {
        Self {
            work: TempDir::new().unwrap(),
            offline_home: None,
            variables: Vec::new(),
        }
    }

    /// Fills the working folder with `tests/fixtures/models`, whose files name each other by relative paths.
    pub fn with_models(self) -> Self {
        self.copy(fixture("models"), "");
        self
    }

    /// The absolute form of a path in the working folder.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.work.path().join(path)
    }

    /// Writes a file, with its parent folders, and returns its absolute path.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Copies a file or a whole folder to `to` in the working folder, and returns its absolute path.
    pub fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> PathBuf {
        let (from, to) = (from.as_ref(), to.as_ref());
        if !from.is_dir() {
            return self.write(to, fs::read(from).unwrap());
        }
        for entry in fs::read_dir(from).unwrap() {
            let entry = entry.unwrap();
            self.copy(entry.path(), to.join(entry.file_name()));
        }
        self.path(to)
    }

    /// Makes any command run in the working folder, under this sandbox's Hub settings.
    pub fn enter(&self, mut command: Command) -> Command {
        command.current_dir(self.work.path()).stdin(Stdio::null());
        command.envs(self.variables.iter().copied());
        if let Some(home) = &self.offline_home {
            for (name, _) in std::env::vars_os() {
                let text = name.to_string_lossy();
                if text.starts_with("HF_") || text.starts_with("HUGGING") {
                    command.env_remove(name);
                }
            }
            command
                .env("HF_HOME", home.path())
                .env("HF_HUB_OFFLINE", "1");
        }
        command
    }

    /// The `ft` command, not yet started: add arguments or variables, then pass it to [`run`].
    pub fn command(&self) -> Command {
        self.enter(Command::new(env!("CARGO_BIN_EXE_ft")))
    }

    /// Runs `ft` with these arguments to its end.
    pub fn ft(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Finished {
        run(self.command().args(args))
    }

    /// Trains one of the cases that [`Self::with_models`] brings, with further `key=value` settings.
    pub fn train(&self, case: &str, settings: &[&str]) -> Finished {
        let config = format!("cases/{case}/config.yaml");
        run(self
            .command()
            .args(["train", "--config", &config])
            .args(settings))
    }
}

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Finished {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    Finished {
        command: format!("{command:?}"),
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

/// What a command printed, and how it ended.
#[must_use = "say whether it `succeeds` or `fails_with` some words"]
pub struct Finished {
    command: String,
    /// The exit code, or `None` if a signal ended the command.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// The standard output and error of a command that ended as expected.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Asserts a zero exit status.
    #[track_caller]
    pub fn succeeds(self) -> Printed {
        self.require(self.code == Some(0), "should have succeeded");
        self.printed()
    }

    /// Asserts an orderly failure (no panic or signal) whose message has each word, in any letter case.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) -> Printed {
        let orderly =
            self.code.is_some_and(|code| code != 0) && !self.stderr.contains("panicked at");
        self.require(orderly, "should have failed with a message");
        let message = self.stderr.to_lowercase();
        for word in words {
            let said = message.contains(&word.to_lowercase());
            self.require(said, &format!("should have said {word:?}"));
        }
        self.printed()
    }

    #[track_caller]
    fn require(&self, holds: bool, expectation: &str) {
        let Self {
            command,
            code,
            stdout,
            stderr,
        } = self;
        assert!(
            holds,
            "{command}\n{expectation}; exit code {code:?}\n--- stdout\n{stdout}\n--- stderr\n{stderr}"
        );
    }

    fn printed(self) -> Printed {
        Printed {
            stdout: self.stdout,
            stderr: self.stderr,
        }
    }
}

/// Parses a JSON file.
pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&read_text(path)).unwrap()
}

/// Parses one JSON value from each line.
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")))
        .collect()
}

/// Reads a text file, naming it on failure.
pub fn read_text(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The rows of a run's `metrics.jsonl`, by kind.
pub struct Metrics {
    pub train: Vec<Value>,
    pub eval: Vec<Value>,
}

impl Metrics {
    /// Reads the metrics of the run in this folder.
    pub fn read(run: impl AsRef<Path>) -> Self {
        let rows = json_lines(&read_text(run.as_ref().join("metrics.jsonl")));
        let (train, eval) = rows.into_iter().partition(|row| row.get("loss").is_some());
        Self { train, eval }
    }
}

/// One numeric field from each row.
#[track_caller]
pub fn column(rows: &[Value], key: &str) -> Vec<f64> {
    rows.iter()
        .map(|row| {
            row[key]
                .as_f64()
                .unwrap_or_else(|| panic!("no number {key:?} in {row}"))
        })
        .collect()
}
