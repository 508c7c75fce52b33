//! Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

use super::exit;
use ft_hub::HiddenFolder;

pub const STOPPING_MESSAGE: &str =
    "Finishing this step and saving. A second signal exits at once, without saving";

/// The signals that ask a process to stop. Under `nohup`, SIGHUP stays ignored.
pub fn stop_signals() -> Vec<i32> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hangup).collect()
}

/// Whether this signal, if it comes second, ends the process at once. SIGHUP does not, since a closing
/// terminal may send it twice and systemd sends it after SIGTERM.
pub fn forces_exit(signal: i32) -> bool {
    signal != SIGHUP
}

#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: a zeroed `sigaction` is valid, and with a null new action the call only writes the current
    // one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a stop signal remove any unfinished output and exit. This is for commands that have no checkpoint
/// to save.
pub fn clean_up_on_signal() -> Result<()> {
    let mut signals = Signals::new(stop_signals())?;
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            HiddenFolder::remove_all_and_exit(128 + signal);
        }
    });
    Ok(())
}

/// The flag by which a signal asks training to save and stop. Until it is armed there is nothing to save,
/// so a signal simply ends the process.
#[derive(Default)]
pub struct StopSignal {
    flag: Arc<AtomicBool>,
    status: Arc<AtomicUsize>,
    is_armed: AtomicBool,
    /// A supervised rank ignores a second signal: its supervisor receives the signals too, and forces the
    /// exit.
    is_supervised: bool,
}

impl StopSignal {
    pub fn supervised() -> Self {
        Self {
            is_supervised: true,
            ..Self::default()
        }
    }

    /// Installs the handlers and returns the flag. The first signal sets the flag, and a second ends the
    /// process.
    pub fn arm(&self) -> Result<Arc<AtomicBool>> {
        self.arm_with(STOPPING_MESSAGE)
    }

    /// Like [`Self::arm`], for work that does something else than saving. The first signal logs `message`.
    pub fn arm_with(&self, message: &'static str) -> Result<Arc<AtomicBool>> {
        if self.is_armed.swap(true, SeqCst) {
            return Ok(self.flag.clone());
        }
        for signal in stop_signals() {
            // Handlers run in the order of registration, so on the first signal this one sees the flag
            // still unset.
            if !self.is_supervised && forces_exit(signal) {
                flag::register_conditional_shutdown(signal, 128 + signal, self.flag.clone())?;
            }
            flag::register_usize(signal, self.status.clone(), 128 + signal as usize)?;
            flag::register(signal, self.flag.clone())?;
        }
        if !self.is_supervised {
            let mut signals = Signals::new(stop_signals())?;
            std::thread::spawn(move || signals.forever().next().map(|_| log::info!("{message}")));
        }
        Ok(self.flag.clone())
    }

    /// Requests a stop, as a first signal would.
    pub fn request(&self) {
        self.flag.store(true, SeqCst);
        if !self.is_armed.load(SeqCst) {
            std::process::exit(exit::INTERRUPTED.into());
        }
    }

    /// The exit status of a stopped run: 128 plus the signal's number, or that of SIGTERM if only another
    /// rank got a signal.
    pub fn status(&self) -> u8 {
        match self.status.load(SeqCst) {
            0 => exit::INTERRUPTED,
            status => status as u8,
        }
    }
}
