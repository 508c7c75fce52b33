//! Runs Python code in a child process, and exchanges lines of JSON with it. It knows nothing of
//! rewards. `worker.py` is the other end.
//!
//! The lines travel over a socket that the child gets as its standard input and at once moves out of
//! reach. Its standard output is this process's standard error, so nothing that it prints or reads
//! can disturb the exchange or a command's result.

use std::{
    env,
    io::{self, BufRead, BufReader, ErrorKind, Write},
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// How long a worker has to write its stack, or to exit.
const GRACE: Duration = Duration::from_secs(2);
/// The pause after which a stack is taken to be complete.
const QUIET: Duration = Duration::from_millis(300);

pub struct PythonWorker {
    interpreter: PathBuf,
    /// The worker's guardian, which leads the process group.
    child: Child,
    socket: BufReader<UnixStream>,
    /// Whether a call went unanswered, after which no other can be made.
    is_lost: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Result(Value),
    Error(String),
}

/// The error of a call that was not answered in time.
#[derive(Debug)]
pub struct TimedOut {
    /// Where each thread and task was.
    pub stack: String,
}

impl std::fmt::Display for TimedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Python did not answer in time\n{}", self.stack)
    }
}

impl std::error::Error for TimedOut {}

/// The interpreter that is `named`, or that of the active virtual or conda environment, or else
/// `python3` on the `PATH`. An environment's folder may be named in place of its interpreter.
pub fn interpreter(named: Option<&Path>) -> PathBuf {
    let inside = |folder: &Path| Some(folder.join("bin/python")).filter(|it| it.is_file());
    if let Some(named) = named {
        return inside(named).unwrap_or(named.into());
    }
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].map(env::var_os);
    let found = active.iter().flatten().find_map(|it| inside(it.as_ref()));
    found.unwrap_or("python3".into())
}

impl PythonWorker {
    pub fn start(interpreter: PathBuf) -> Result<Self> {
        let (own, theirs) = UnixStream::pair()?;
        let source = serde_json::to_string(include_str!("worker.py"))?;
        let mut command = Command::new(&interpreter);
        // A JSON string is a Python literal too. Compiling it gives its frames a name.
        let code = format!("exec(compile({source}, '<ft worker>', 'exec'))");
        command.args(["-u", "-c", &code]);
        // The order of a set of strings is then the same in a resumed run.
        if env::var_os("PYTHONHASHSEED").is_none() {
            command.env("PYTHONHASHSEED", "0");
        }
        // A group of its own keeps the terminal's Ctrl-C from it, so the step can finish.
        (command.stdin(OwnedFd::from(theirs)).stdout(io::stderr())).process_group(0);
        let child = command.spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot start {}", interpreter.display()))?,
            interpreter,
            socket: BufReader::new(own),
            is_lost: false,
        })
    }

    pub fn interpreter(&self) -> &Path {
        &self.interpreter
    }

    /// Runs `source` as the module `name`, whose functions can then be called.
    pub fn load(&mut self, name: &str, source: &str, limit: Option<Duration>) -> Result<()> {
        let arguments = json!({"name": name, "source": source});
        self.call("__main__.load", arguments, limit)
    }

    /// Calls `module.function` with the keyword arguments of an object. An exception's error is its
    /// traceback, and a call that takes longer than `limit` fails with [`TimedOut`].
    pub fn call<T: DeserializeOwned>(
        &mut self,
        function: &str,
        arguments: impl Serialize,
        limit: Option<Duration>,
    ) -> Result<T> {
        if std::mem::replace(&mut self.is_lost, true) {
            bail!("the Python process has ended");
        }
        let mut request = serde_json::to_vec(&(function, arguments))?;
        request.push(b'\n');
        self.socket.get_ref().set_write_timeout(limit)?;
        // If the worker has ended, reading finds out why.
        let _ = self.socket.get_mut().write_all(&request);
        // A line that is no reply is part of the stack that Python writes when it crashes.
        let mut stack = String::new();
        loop {
            let Some(line) = self.read_line(limit) else {
                let stack = self.stack();
                self.kill();
                return Err(TimedOut { stack }.into());
            };
            if line.is_empty() {
                let ending = describe(self.kill());
                bail!("{}", format!("Python {ending}\n{stack}").trim_end());
            }
            let Ok(reply) = serde_json::from_str(&line) else {
                stack.extend((!is_own_frame(&line)).then_some(line));
                continue;
            };
            self.is_lost = false;
            return match reply {
                Reply::Result(result) => Ok(serde_json::from_value(result)?),
                Reply::Error(traceback) => Err(anyhow!(traceback)),
            };
        }
    }

    /// The next line, which is empty if the worker has ended, or `None` if none comes in time.
    fn read_line(&mut self, limit: Option<Duration>) -> Option<String> {
        let mut line = Vec::new();
        let read = (self.socket.get_ref().set_read_timeout(limit))
            .and_then(|()| self.socket.read_until(b'\n', &mut line));
        match read.map_err(|error| error.kind()) {
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => None,
            _ => Some(String::from_utf8_lossy(&line).into()),
        }
    }

    /// Asks a worker that hangs where it is.
    fn stack(&mut self) -> String {
        send_signal(self.child.id() as i32, libc::SIGUSR1);
        let (mut stack, mut limit) = (String::new(), GRACE);
        while let Some(line) = self.read_line(Some(limit)).filter(|it| !it.is_empty()) {
            limit = QUIET;
            stack.extend((!is_own_frame(&line) && !line.starts_with('{')).then_some(line));
        }
        stack.trim_end().into()
    }

    /// Hangs up, upon which the guardian kills the worker and all that it started.
    fn kill(&mut self) -> Option<ExitStatus> {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
        self.exit_status().or_else(|| {
            send_signal(-(self.child.id() as i32), libc::SIGKILL);
            self.child.wait().ok()
        })
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < GRACE => thread::sleep(Duration::from_millis(2)),
                status => return status.ok()?,
            }
        }
    }
}

impl Drop for PythonWorker {
    fn drop(&mut self) {
        // The end of its input lets the worker exit normally, and so flush the user's files.
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        if self.exit_status().is_none() {
            self.kill();
        }
    }
}

/// Whether a line of a stack is in the embedded code, or in the command line that runs it.
fn is_own_frame(line: &str) -> bool {
    line.contains("File \"<ft ") || line.contains("File \"<string>\", line 1 in <module>")
}

fn describe(status: Option<ExitStatus>) -> String {
    let Some(signal) = status.and_then(|it| it.signal()) else {
        let code = status.and_then(|it| it.code());
        return code.map_or("ended".into(), |code| format!("exited with status {code}"));
    };
    let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
    format!("was killed by {name}")
}

#[allow(unsafe_code)]
fn send_signal(process: i32, signal: i32) {
    // SAFETY: the call touches no memory. The id is that of a child that has not been waited for, or
    // of its group, so it cannot have passed to another process.
    unsafe { libc::kill(process, signal) };
}
