//! What a panic does, on any thread. Inside a task it fails that task. Anywhere else it ends the process.
//!
//! A thread that dies loses its state, and other threads would wait for it forever. Ending the process is safe:
//! systemd restarts the daemon, and the store says what to finish or undo.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::{process, thread};

use super::TaskFailed;

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// Runs `task`, and turns its panic into an error.
pub fn catch_panic<T>(task: impl FnOnce() -> T) -> Result<T, TaskFailed> {
    let was_in_task = IS_IN_TASK.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(task));
    IS_IN_TASK.set(was_in_task);
    result.map_err(|_| TaskFailed::Panicked)
}

/// Makes a panic outside a task end the process, also on the threads that libraries start. Call it on the main
/// thread, before any other thread starts.
pub fn exit_on_panic() {
    let main_thread = thread::current().id();
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        // The main thread ends the process by itself, and cleans up on the way.
        if !IS_IN_TASK.get() && thread::current().id() != main_thread {
            process::exit(1);
        }
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::base::threads::Pool;

    const WHERE: &str = "NODEPLUG_TEST_PANICS_IN";
    const SURVIVED: i32 = 7;

    /// A process has only one panic hook, so the test runs each case in a process of its own.
    #[test]
    fn a_panic_ends_the_process_unless_it_is_in_a_task() {
        if let Ok(case) = std::env::var(WHERE) {
            panic_in(&case);
            process::exit(SURVIVED);
        }
        let name = thread::current().name().unwrap().to_owned();
        for (case, code) in [("task", SURVIVED), ("thread", 1), ("report", 1)] {
            let mut again = Command::new(std::env::current_exe().unwrap());
            let output = again.args(["--exact", &name]).env(WHERE, case).output().unwrap();
            assert_eq!(output.status.code(), Some(code), "{case}");
        }
    }

    fn panic_in(case: &str) {
        exit_on_panic();
        let (running, ended) = crossbeam_channel::bounded::<()>(0);
        let pool = Pool::new("test", 1);
        match case {
            "task" => pool.run(|| panic!(), |_| drop(running)),
            "report" => pool.run(|| running, |_running| panic!()),
            _ => drop(thread::spawn(move || {
                let _running = running;
                panic!();
            })),
        }
        let _ = ended.recv();
    }
}
