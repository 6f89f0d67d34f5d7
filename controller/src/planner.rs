//! The thread that owns the [`Scheduler`]. Tasks reach it only by message, so none of them ever blocks on planning.
//!
//! Messages are handled in the order in which they were sent, between the turns of pods. The watches may have only a
//! few on the way. That bounds the memory of a first listing, and the wait of every other message.

mod pace;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tessera_runtime::metrics::Histogram;
use tessera_scheduler::{Effect, Outcome, QueuedEvent, Scheduler, Turn};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Semaphore, oneshot};

use self::pace::Pace;
use crate::leader::{Leadership, Term};

const MAX_QUEUED_OBSERVATIONS: usize = 128;
/// After this many messages a pod gets a turn, even if more are waiting.
const MAX_BATCH: usize = 1024;

type Job = Box<dyn FnOnce(&mut Scheduler, Instant) + Send>;

enum Message {
    Run(Job),
    /// Answered once there is an event.
    NextEvent(oneshot::Sender<QueuedEvent>),
}

/// The handle to the thread, which ends when this is dropped.
pub struct Planner {
    messages: mpsc::Sender<Message>,
    room_for_observations: Arc<Semaphore>,
    term: Arc<Mutex<Option<Term>>>,
}

/// Without the planner the process is about to end, so there is nothing better to do than to wait for that.
async fn answer<T>(receiver: oneshot::Receiver<T>) -> T {
    match receiver.await {
        Ok(answer) => answer,
        Err(_planner_ended) => std::future::pending().await,
    }
}

fn reply<T>(sender: oneshot::Sender<T>, answer: T) {
    if sender.send(answer).is_err() {
        tracing::debug!("the planner's answer came after its caller had given up");
    }
}

impl Planner {
    /// Also returns the effects to perform. That channel closes if the thread panics.
    pub fn start(
        scheduler: Scheduler,
        leadership: Arc<Leadership>,
        turn_seconds: Histogram,
    ) -> std::io::Result<(Planner, UnboundedReceiver<Effect>)> {
        let (messages, inbox) = mpsc::channel();
        let (outbox, effects) = unbounded_channel();
        let term = Arc::new(Mutex::new(None));
        let worker = Worker { scheduler, inbox, outbox, leadership, term: term.clone(), writer: None, turn_seconds };
        // Selectors are evaluated by recursion, so the thread gets as much stack as a main thread has.
        std::thread::Builder::new().name("planner".into()).stack_size(8 << 20).spawn(move || worker.run())?;
        let room_for_observations = Arc::new(Semaphore::new(MAX_QUEUED_OBSERVATIONS));
        Ok((Planner { messages, room_for_observations, term }, effects))
    }

    fn send(&self, message: Message) {
        if self.messages.send(message).is_err() {
            tracing::debug!("dropped a message, since the planner has ended");
        }
    }

    /// Hands over what a watch has seen, once there is room for it.
    pub async fn observe(&self, change: impl FnOnce(&mut Scheduler, Instant) + Send + 'static) {
        let room = self.room_for_observations.clone().acquire_owned().await;
        self.send(Message::Run(Box::new(move |scheduler, now| {
            change(scheduler, now);
            drop(room);
        })));
    }

    pub fn complete(&self, outcome: Outcome) {
        self.send(Message::Run(Box::new(move |scheduler, now| scheduler.complete(outcome, now))));
    }

    /// Runs `query` after all that was sent before.
    pub async fn ask<T: Send + 'static>(&self, query: impl FnOnce(&mut Scheduler, Instant) -> T + Send + 'static) -> T {
        let (sender, receiver) = oneshot::channel();
        self.send(Message::Run(Box::new(move |scheduler, now| reply(sender, query(scheduler, now)))));
        answer(receiver).await
    }

    /// Waits for the next event to write. Only one task may call this.
    pub async fn next_event(&self) -> QueuedEvent {
        let (sender, receiver) = oneshot::channel();
        self.send(Message::NextEvent(sender));
        answer(receiver).await
    }

    /// The term for which the scheduler has built its queue, if it leads.
    pub fn term(&self) -> Option<Term> {
        *self.term.lock()
    }
}

/// The rest of the controller has ended.
struct Abandoned;

struct Worker {
    scheduler: Scheduler,
    inbox: mpsc::Receiver<Message>,
    outbox: UnboundedSender<Effect>,
    leadership: Arc<Leadership>,
    term: Arc<Mutex<Option<Term>>>,
    /// The writer of events, while it waits for one.
    writer: Option<oneshot::Sender<QueuedEvent>>,
    turn_seconds: Histogram,
}

impl Worker {
    fn run(mut self) {
        let mut pace = Pace::default();
        while self.step(&mut pace).is_ok() {}
    }

    fn step(&mut self, pace: &mut Pace) -> Result<(), Abandoned> {
        self.take_messages(pace.timeout(Instant::now()))?;
        self.catch_up();
        let start = Instant::now();
        let turn = if pace.is_backing_off(start) {
            self.scheduler.schedule_ordinary(start)
        } else {
            self.scheduler.schedule_one(start)
        };
        let end = Instant::now();
        if turn != Turn::Idle {
            self.turn_seconds.observe((end - start).as_secs_f64());
        }
        *pace = pace.after(turn, start, end);
        self.hand_out()
    }

    /// Waits up to `timeout` for one message, and takes those that follow it without waiting.
    fn take_messages(&mut self, mut timeout: Duration) -> Result<(), Abandoned> {
        for _ in 0..MAX_BATCH {
            match self.inbox.recv_timeout(timeout) {
                Ok(Message::Run(job)) => job(&mut self.scheduler, Instant::now()),
                Ok(Message::NextEvent(writer)) => self.writer = Some(writer),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Err(Abandoned),
            }
            timeout = Duration::ZERO;
        }
        Ok(())
    }

    /// Follows the election and reconciles. Another replica may have led between two terms, so no plan outlives one.
    fn catch_up(&mut self) {
        let term = self.leadership.settled_term();
        if *self.term.lock() != term {
            self.scheduler.stand_down();
            if term.is_some() {
                self.scheduler.lead(Instant::now());
            }
        }
        if term.is_none() && self.leadership.other().is_some() {
            self.scheduler.follow(Instant::now());
        }
        self.scheduler.reconcile(Instant::now());
        *self.term.lock() = term;
    }

    fn hand_out(&mut self) -> Result<(), Abandoned> {
        // The term may have ended during the turn. The next step then drops what was decided.
        if *self.term.lock() != self.leadership.settled_term() {
            return Ok(());
        }
        for effect in self.scheduler.take_effects() {
            self.outbox.send(effect).map_err(|_closed| Abandoned)?;
        }
        if let Some(writer) = self.writer.take() {
            match self.scheduler.take_event() {
                Some(event) => reply(writer, event),
                None => self.writer = Some(writer),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tessera_runtime::metrics::seconds;
    use tessera_scheduler::Settings;

    use super::*;

    fn standby() -> (Planner, UnboundedReceiver<Effect>) {
        Planner::start(Scheduler::new(Settings::new("own")), Arc::default(), seconds()).unwrap()
    }

    #[tokio::test]
    async fn watches_wait_for_a_busy_planner_and_queries_do_not_wait_for_room() {
        let (planner, _effects) = standby();
        let (release, released) = mpsc::channel();
        planner.observe(move |_, _| released.recv().unwrap()).await;
        for _ in 1..MAX_QUEUED_OBSERVATIONS {
            planner.observe(|_, _| {}).await;
        }
        assert!(planner.observe(|_, _| {}).now_or_never().is_none());

        let mut query = Box::pin(planner.ask(|scheduler, _| scheduler.leads()));
        assert!((&mut query).now_or_never().is_none());
        release.send(()).unwrap();
        assert!(!query.await);
        assert_eq!(planner.room_for_observations.available_permits(), MAX_QUEUED_OBSERVATIONS);
    }

    #[tokio::test]
    async fn a_panic_closes_the_channel_of_effects() {
        let (planner, mut effects) = standby();
        planner.observe(|_, _| panic!("a bug")).await;
        assert!(effects.recv().await.is_none());
    }
}
