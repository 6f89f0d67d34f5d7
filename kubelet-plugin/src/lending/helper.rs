//! Makes the driver's checkpoint calls in a process that can be killed. Each call and each answer is a line of JSON.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tessera_lending::{Call, State};

use crate::host::cuda::checkpoint::Checkpoints;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done(State),
    /// With the driver's error.
    Refused(u32),
    /// The call has not reached the driver, for this reason.
    NotMade(String),
    /// The helper has ended or was given up, and the call may have had its effect or not.
    Lost,
}

/// The helper's own work. It ends when the plugin does.
pub fn answer_checkpoint_calls() -> anyhow::Result<()> {
    let driver = Checkpoints::open();
    for line in std::io::stdin().lines() {
        let (call, pid) = serde_json::from_str(&line?)?;
        let answer = match driver.as_ref().map(|driver| driver.call(call, pid)) {
            Ok(Ok(outcome)) => outcome.map_or_else(Answer::Refused, Answer::Done),
            Ok(Err(error)) => Answer::NotMade(format!("{error:#}")),
            Err(error) => Answer::NotMade(format!("{error:#}")),
        };
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(())
}

/// It is killed when it is dropped.
pub struct Helper {
    child: Option<Child>,
    input: ChildStdin,
    answers: Receiver<Answer>,
}

impl Helper {
    pub fn start(mut own_program: Command) -> anyhow::Result<Helper> {
        let spawned = own_program.arg("checkpoint").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.context("starting the process for CUDA's checkpoint calls")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            // The driver may print lines of its own.
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            for answer in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
                // The helper has been dropped.
                if sender.send(answer).is_err() {
                    break;
                }
            }
        });
        Ok(Helper { child: Some(child), input, answers })
    }

    pub fn ask(&mut self, call: Call, pid: u32) -> anyhow::Result<()> {
        let line = serde_json::to_string(&(call, pid))? + "\n";
        self.input.write_all(line.as_bytes()).context("the process for CUDA's checkpoint calls has ended")
    }

    /// `None` if it takes longer than this.
    pub fn answer(&self, limit: Duration) -> Option<Answer> {
        match self.answers.recv_timeout(limit) {
            Ok(answer) => Some(answer),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Answer::Lost),
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        // One that is stuck in the kernel takes its time to die.
        std::thread::spawn(move || {
            if let Err(error) = child.kill().and_then(|()| child.wait()) {
                tracing::warn!("ending the process for CUDA's checkpoint calls: {error}");
            }
        });
    }
}
