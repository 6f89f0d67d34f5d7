//! A GPU with an owner and a guest, their records and gates, and a plugin that follows [`next`] and can be killed.
//!
//! It panics where the real driver would cost a process its state: at a restore without room, and at a call that reaches
//! a process which is suspended.

use std::time::Duration;

use crate::{
    Call, Ending, Gate, Growth, Intent, Limits, Pace, Process, Role, Side, Situation, State, Step, Underway, Wish, next,
};

/// How often the plugin looks while a loan is under way, what a step costs it, and how long a killed process lasts.
pub const LOOK_EVERY: Duration = Duration::from_millis(50);
const STEP_TAKES: Duration = Duration::from_millis(5);
const KILL_TAKES: Duration = Duration::from_millis(800);
const SPARE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
struct Task {
    pid: u32,
    bytes: u64,
    state: State,
    /// What the plugin believes.
    known: State,
    in_call_until: Duration,
    dies_at: Option<Duration>,
}

/// A call of a program's that has yet to get through.
#[derive(Clone, Copy, Debug)]
struct Request {
    since: Duration,
    /// If set, the call waits until the pod has the whole GPU. Above zero, it then starts a process that takes so much.
    new_bytes: Option<u64>,
    lasts: Duration,
}

/// One pod.
#[derive(Clone, Debug)]
pub struct Pod {
    pub intent: Intent,
    pub gate: Gate,
    pub ending: Option<Ending>,
    /// How long each of its calls has waited, of those that had to.
    pub waits: Vec<Duration>,
    absent_since: Duration,
    tasks: Vec<Task>,
    request: Option<Request>,
}

#[derive(Clone, Copy, Debug)]
struct Moving {
    role: Role,
    pid: u32,
    call: Call,
    since: Duration,
    until: Duration,
    /// Whether the plugin that made the call still waits for the answer.
    is_awaited: bool,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub now: Duration,
    pub owner: Option<Pod>,
    pub guest: Option<Pod>,
    pub may_suspend_guest: bool,
    pub wish: Wish,
    /// What a process of neither side holds.
    pub strangers_bytes: u64,
    growth: Growth,
    total_bytes: u64,
    limits: Limits,
    /// The driver's pace, and what the plugin has learned of it.
    real_pace: Pace,
    pace: Pace,
    wanted_at: Duration,
    moving: Vec<Moving>,
    pids: u32,
}

impl Pod {
    fn new(intent: Intent, gate: Gate, now: Duration) -> Pod {
        Pod { intent, gate, ending: None, waits: Vec::new(), absent_since: now, tasks: Vec::new(), request: None }
    }

    pub fn is_waiting(&self) -> bool {
        self.request.is_some()
    }

    pub fn processes(&self) -> usize {
        self.tasks.len()
    }

    /// Whether it has processes, and nothing keeps them from working.
    pub fn can_work(&self) -> bool {
        self.gate != Gate::Closed && !self.tasks.is_empty()
    }

    pub fn is_suspended(&self) -> bool {
        self.intent == Intent::Away && self.tasks.iter().all(|task| task.state == State::Checkpointed)
    }

    /// Has the plugin believe that all of the pod's processes are in `state`.
    fn assume_all(&mut self, state: State) {
        for task in &mut self.tasks {
            task.known = state;
        }
    }

    fn bytes_on_gpu(&self) -> u64 {
        self.tasks.iter().filter(|task| task.state != State::Checkpointed).map(|task| task.bytes).sum()
    }

    fn side(&self, now: Duration) -> Side {
        let process = |task: &Task| {
            let state = if self.intent == Intent::Present { State::Running } else { task.known };
            Process { pid: task.pid, state, bytes: task.bytes }
        };
        Side {
            intent: self.intent,
            absent_for: now - self.absent_since,
            gates: vec![self.gate],
            processes: self.tasks.iter().map(process).collect(),
            is_in_call: self.tasks.iter().any(|task| now < task.in_call_until),
            waited: self.request.map(|request| now - request.since),
            has_strays: false,
            spare_bytes: SPARE_BYTES,
        }
    }
}

impl Model {
    /// A GPU whose owner has yet to start a process.
    pub fn new(total_bytes: u64, real_pace: Pace, limits: Limits, now: Duration) -> Model {
        Model {
            now,
            owner: Some(Pod::new(Intent::Present, Gate::Open, now)),
            guest: None,
            may_suspend_guest: true,
            wish: Wish::Stay,
            strangers_bytes: 0,
            growth: Growth::default(),
            total_bytes,
            limits,
            real_pace,
            pace: Pace::default(),
            wanted_at: now,
            moving: Vec::new(),
            pids: 0,
        }
    }

    pub fn add_guest(&mut self, may_be_suspended: bool) {
        self.guest = Some(Pod::new(Intent::Away, Gate::Closed, self.now));
        self.may_suspend_guest = may_be_suspended;
    }

    fn pod(&mut self, role: Role) -> Option<&mut Pod> {
        match role {
            Role::Owner => self.owner.as_mut(),
            Role::Guest => self.guest.as_mut(),
        }
    }

    fn task(&mut self, role: Role, pid: u32) -> Option<&mut Task> {
        self.pod(role)?.tasks.iter_mut().find(|task| task.pid == pid)
    }

    pub fn free_bytes(&self) -> u64 {
        let held: u64 = self.owner.iter().chain(&self.guest).map(Pod::bytes_on_gpu).sum();
        self.total_bytes.saturating_sub(held + self.strangers_bytes)
    }

    /// A pod calls CUDA for so long, from a process that it has, or from a new one that takes `new_bytes` if they are free.
    pub fn ask(&mut self, role: Role, new_bytes: Option<u64>, lasts: Duration) {
        let since = self.now;
        if let Some(pod) = self.pod(role) {
            pod.request.get_or_insert(Request { since, new_bytes, lasts });
        }
        self.let_through(role);
    }

    fn let_through(&mut self, role: Role) {
        let now = self.now;
        let free = self.free_bytes();
        self.pids += 1;
        let pid = self.pids;
        let Some(pod) = self.pod(role) else { return };
        let gate = pod.gate;
        let passes =
            |request: &mut Request| gate == Gate::Open || (gate == Gate::Crowded && request.new_bytes.is_none());
        let Some(request) = pod.request.take_if(passes) else { return };
        if now > request.since {
            pod.waits.push(now - request.since);
        }
        if let Some(bytes) = request.new_bytes.filter(|bytes| *bytes > 0 && bytes + 2 * SPARE_BYTES <= free) {
            let state = State::Running;
            pod.tasks.push(Task { pid, bytes, state, known: state, in_call_until: now, dies_at: None });
        }
        for task in pod.tasks.iter_mut().filter(|task| task.dies_at.is_none()) {
            assert_eq!(task.state, State::Running, "a call has reached a process of the {role:?}");
            task.in_call_until = now + request.lasts;
        }
    }

    /// The plugin loses all that is not on record. The calls that it has made go on.
    pub fn kill_plugin(&mut self) {
        self.moving.retain(|moving| moving.call != Call::GetState);
        for moving in &mut self.moving {
            moving.is_awaited = false;
        }
        for pod in self.owner.iter_mut().chain(&mut self.guest).filter(|pod| pod.intent != Intent::Present) {
            pod.assume_all(State::Unknown);
        }
        self.pace = Pace::default();
        self.growth = Growth::default();
    }

    /// Lets time pass, in which the plugin does nothing.
    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        let now = self.now;
        for pod in self.owner.iter_mut().chain(&mut self.guest) {
            pod.tasks.retain(|task| task.dies_at.is_none_or(|dies_at| now < dies_at));
        }
        for moving in Vec::from_iter(self.moving.extract_if(.., |moving| moving.until <= now)) {
            let Some(task) = self.task(moving.role, moving.pid) else { continue };
            if moving.call != Call::GetState {
                task.state = moving.call.result();
            }
            if moving.is_awaited {
                task.known = task.state;
                let bytes = task.bytes;
                self.pace.learn(moving.call, bytes, moving.until - moving.since);
            }
        }
        if self.guest.as_ref().is_some_and(|guest| guest.intent != Intent::Ended) {
            self.wanted_at = now;
        }
        self.let_through(Role::Owner);
        self.let_through(Role::Guest);
    }

    fn situation(&self) -> Situation {
        let underway = self.moving.iter().find(|moving| moving.is_awaited);
        Situation {
            owner: self.owner.as_ref().map(|owner| owner.side(self.now)),
            guest: self.guest.as_ref().map(|guest| guest.side(self.now)),
            wish: self.wish,
            may_suspend_guest: self.may_suspend_guest,
            verdict: None,
            unwanted_for: self.now - self.wanted_at,
            free_bytes: self.growth.room_in(self.free_bytes()),
            has_strangers: self.strangers_bytes > 0,
            is_room_shrinking: self.growth.is_going_on(self.now),
            has_guests_remains: false,
            underway: underway.map(|&Moving { role, pid, call, since, .. }| Underway {
                role,
                pid,
                call,
                elapsed: self.now - since,
            }),
            pace: self.pace,
            limits: self.limits,
        }
    }

    fn call(&mut self, role: Role, call: Call, pid: u32) {
        let since = self.now;
        let free = self.free_bytes();
        let real_pace = self.real_pace;
        let is_alone = self.owner.iter().chain(&self.guest).all(|pod| pod.gate == Gate::Closed);
        // The driver answers about a process only once it has finished moving it.
        let earlier = self.moving.iter().find(|moving| moving.pid == pid).map(|moving| moving.until);
        let Some(task) = self.task(role, pid) else { return };
        let needed = match call {
            Call::GetState => task.state,
            Call::Lock => State::Running,
            Call::Checkpoint | Call::Unlock => State::Locked,
            Call::Restore => State::Checkpointed,
        };
        assert!(call == Call::GetState || (earlier.is_none() && task.state == needed), "{call:?} for {task:?}");
        assert!(call != Call::Checkpoint || task.in_call_until <= since, "a checkpoint in the middle of a call");
        if call == Call::Restore {
            assert!(task.bytes <= free && is_alone, "a restore of the {role:?} that may find no room");
            // It takes its memory from the start.
            task.state = State::Locked;
        }
        let until = earlier.unwrap_or(since + real_pace.time_for(call, task.bytes));
        self.moving.push(Moving { role, pid, call, since, until, is_awaited: true });
    }

    fn perform(&mut self, step: Step) {
        let now = self.now;
        match step {
            Step::Record(role, intent) => {
                let Some(pod) = self.pod(role) else { return };
                if pod.intent == Intent::Present {
                    pod.absent_since = now;
                    pod.assume_all(State::Running);
                }
                pod.intent = intent;
            }
            Step::End(ending) => {
                if let Some(guest) = &mut self.guest {
                    guest.intent = Intent::Ended;
                    guest.ending = Some(ending);
                }
            }
            Step::SetGate(role, gate) => {
                if let Some(pod) = self.pod(role) {
                    pod.gate = gate;
                }
            }
            Step::Call(role, call, pid) => self.call(role, call, pid),
            Step::KillGuest => {
                for task in self.guest.iter_mut().flat_map(|guest| &mut guest.tasks) {
                    task.dies_at.get_or_insert(now + KILL_TAKES);
                }
                self.moving.retain(|moving| moving.role != Role::Guest);
            }
            Step::KillFailed(pid) => panic!("process {pid} has lost its state"),
        }
    }

    /// The plugin looks once and takes the step that it finds, if any. That takes a little time.
    pub fn look(&mut self) -> Option<Step> {
        self.growth.note(self.strangers_bytes, self.now);
        let step = next(&self.situation());
        if let Some(step) = step {
            self.perform(step);
        }
        self.pass(if step.is_some_and(|step| step != Step::KillGuest) { STEP_TAKES } else { LOOK_EVERY });
        step
    }

    /// Whether nothing happens until a pod does something, or a long timer runs out.
    pub fn is_at_rest(&self) -> bool {
        let is_settled = |pod: &Pod| matches!(pod.intent, Intent::Present | Intent::Away | Intent::Ended);
        self.moving.is_empty()
            && self.owner.iter().chain(&self.guest).all(is_settled)
            && next(&self.situation()).is_none()
    }
}
