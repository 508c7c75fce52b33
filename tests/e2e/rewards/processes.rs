//! The worker under signals. No process that a reward starts outlives `ft`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::{grpo, sandbox};
use crate::resuming::{Running, checkpoints, signal};
use crate::support::{Sandbox, read_text};

/// At step 1 it starts processes, lists them, and then runs `WAIT`.
const SPAWNING: &str = r#"
import multiprocessing, os, re, subprocess, time
def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [1000])
        started = [subprocess.Popen(["sleep", "1000"], start_new_session=it).pid for it in (False, True)]
        with open("pids.part", "w") as file:
            print(os.getppid(), os.getpid(), *started, file=file)
        os.rename("pids.part", "pids")
        WAIT
    return range(len(completions))
"#;

/// A run that is inside its reward, and the ids of the reward's processes.
fn start(wait: &str) -> (Sandbox, Running, Vec<u32>) {
    let sandbox = sandbox(&SPAWNING.replace("WAIT", wait));
    let mut running = Running::start(grpo(&sandbox, "run", "").process_group(0));
    running.until(|| sandbox.path("pids").exists());
    let listed = read_text(sandbox.path("pids"));
    let ids = listed.split_whitespace().map(|id| id.parse().unwrap());
    (sandbox, running, ids.collect())
}

#[track_caller]
fn assert_all_end(processes: &[u32]) {
    let runs = |id: &&u32| {
        let stat = std::fs::read_to_string(Path::new("/proc").join(format!("{id}/stat")));
        stat.is_ok_and(|stat| !stat.contains(") Z "))
    };
    let began = Instant::now();
    while let Some(id) = processes.iter().find(runs) {
        assert!(began.elapsed().as_secs() < 60, "process {id} is left");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn a_stop_signal_lets_the_reward_finish_and_saves() {
    let wait = "while not os.path.exists('go'): time.sleep(0.01)";
    let (sandbox, mut running, processes) = start(wait);
    // A terminal signals ft's group, and a scheduler every process.
    let group = format!("kill -INT -{}", running.0.id());
    crate::support::run(std::process::Command::new("sh").args(["-c", &group])).succeeds();
    processes[..2].iter().for_each(|&id| signal(id, "TERM"));
    sandbox.write("go", "");
    assert_eq!(running.0.wait().unwrap().code(), Some(130));
    assert_eq!(checkpoints(&sandbox.path("run")).len(), 1);
    assert_all_end(&processes);
}

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn a_reward_that_is_stuck_in_c_ends_when_ft_is_killed() {
    let (_sandbox, running, processes) = start("re.match('(a+)+b', 'a' * 99)");
    drop(running);
    assert_all_end(&processes);
}
