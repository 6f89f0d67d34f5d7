//! Calls that only ask how things stand. JAX makes them for each of its streams every five seconds, however idle it is.
//!
//! One that succeeds is no use of the GPU. Each thread keeps the answers that the driver has given it since the process's
//! last other call. Nothing but another call can change those, so while the gate is closed they are given again. Any other
//! question waits at the gate, and so asks for the GPU.
//!
//! `cuCtxGetCurrent` must not be one of them. The CUDA runtime begins its calls with it, and with an answer could go on to
//! the driver's private functions, which pass no gate.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ffi::c_void;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use super::gate;
use crate::driver::{SUCCESS, Status};
use crate::gate_state::count_call;

const MOST_ANSWERS: usize = 256;
const NO_KEY: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Poll {
    /// Changes nothing if the thread has that context already.
    SetContext = 1,
    IsCapturing,
    /// Succeeds if a stream or an event has no work left.
    IsDone,
}

impl Poll {
    pub fn named(name: &[u8]) -> Option<Poll> {
        match name.strip_suffix(b"_ptsz").unwrap_or(name) {
            b"cuCtxSetCurrent" => Some(Poll::SetContext),
            b"cuStreamIsCapturing" => Some(Poll::IsCapturing),
            b"cuStreamQuery" | b"cuEventQuery" => Some(Poll::IsDone),
            _ => None,
        }
    }

    pub fn numbered(number: u32) -> Option<Poll> {
        [Poll::SetContext, Poll::IsCapturing, Poll::IsDone].get((number as usize).checked_sub(1)?).copied()
    }

    /// The handle that a call with these arguments is about, and where it puts its answer and how many bytes that has.
    fn parts(self, [first, second]: [u64; 2]) -> (u64, *mut u8, usize) {
        match self {
            Poll::SetContext | Poll::IsDone => (first, core::ptr::dangling_mut(), 0),
            Poll::IsCapturing => (first, core::ptr::with_exposed_provenance_mut(second as usize), size_of::<u32>()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Question {
    function: usize,
    handle: u64,
}

type Answer = [u8; 4];

/// What one thread has been told since the process's count of calls was `calls`.
#[derive(Default)]
struct Answers {
    calls: u32,
    given: Vec<(Question, Answer)>,
}

impl Answers {
    fn get(&self, question: Question) -> Option<Answer> {
        self.given.iter().find(|(asked, _)| *asked == question).map(|(_, answer)| *answer)
    }

    fn keep(&mut self, poll: Poll, question: Question, answer: Answer, calls: u32) {
        if self.calls == calls && self.get(question) == Some(answer) {
            return;
        }
        // The default stream is another in each context.
        if self.calls != calls || poll == Poll::SetContext || self.given.len() == MOST_ANSWERS {
            self.given.clear();
        }
        self.calls = calls;
        self.given.retain(|(asked, _)| *asked != question);
        self.given.push((question, answer));
    }
}

unsafe extern "C" fn forget(answers: *mut c_void) {
    // SAFETY: the thread's value came from a box, and the C library hands it over once.
    drop(unsafe { Box::from_raw(answers.cast::<Answers>()) });
}

/// The key of each thread's [`Answers`]. This library has no thread-local variables, which need the standard library.
fn key() -> Option<libc::pthread_key_t> {
    static KEY: AtomicU32 = AtomicU32::new(NO_KEY);
    let mut key = KEY.load(Acquire);
    if key != NO_KEY {
        return Some(key);
    }
    // SAFETY: the pointer is to a value that outlives the call, and this library is never unloaded.
    if unsafe { libc::pthread_key_create(&mut key, Some(forget)) } != 0 {
        return None;
    }
    match KEY.compare_exchange(NO_KEY, key, AcqRel, Acquire) {
        Ok(_) => Some(key),
        Err(of_another_thread) => {
            // SAFETY: no other thread has seen this key.
            unsafe { libc::pthread_key_delete(key) };
            Some(of_another_thread)
        }
    }
}

/// `None` if the C library has no room for them. `work` must not call this again.
fn with_answers<T>(work: impl FnOnce(&mut Answers) -> T) -> Option<T> {
    let key = key()?;
    // SAFETY: the value is null or from a box, and only this thread reaches it.
    unsafe {
        let mut answers = libc::pthread_getspecific(key).cast::<Answers>();
        if answers.is_null() {
            answers = Box::into_raw(Box::default());
            if libc::pthread_setspecific(key, answers.cast()) != 0 {
                forget(answers.cast());
                return None;
            }
        }
        Some(work(&mut *answers))
    }
}

/// Makes the call of `function`, or answers it as before.
///
/// # Safety
/// `arguments` must be the first two of the call, and as the driver's manual says.
pub unsafe fn ask(poll: Poll, function: *mut c_void, arguments: [u64; 2], call: impl Fn() -> Status) -> Status {
    let (handle, place, size) = poll.parts(arguments);
    let question = Question { function: function.addr(), handle };
    // To set no context pops the thread's stack of them.
    let can_repeat = !place.is_null() && (poll != Poll::SetContext || handle != 0);
    if can_repeat
        && gate::is_closed()
        && let Some(Some(answer)) =
            with_answers(|answers| if gate::is_still_at(answers.calls) { answers.get(question) } else { None })
    {
        // SAFETY: the caller vouches for the place.
        unsafe { place.copy_from_nonoverlapping(answer.as_ptr(), size) };
        return SUCCESS;
    }
    gate::pass(0, || {
        let calls = gate::calls();
        let status = call();
        if status == SUCCESS && can_repeat {
            let mut answer = Answer::default();
            // SAFETY: the driver has just written there.
            unsafe { place.copy_to_nonoverlapping(answer.as_mut_ptr(), size) };
            with_answers(|answers| answers.keep(poll, question, answer, calls));
        } else {
            count_call();
        }
        status
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn about(function: usize, handle: u64) -> Question {
        Question { function, handle }
    }

    #[test]
    fn answers_last_until_another_call_or_another_context() {
        let first_context = about(1, 10);
        let second_context = about(1, 11);
        let stream = about(2, 20);
        let mut answers = Answers::default();
        for _round in 0..2 {
            answers.keep(Poll::SetContext, first_context, [0; 4], 5);
            answers.keep(Poll::IsCapturing, stream, [7; 4], 5);
        }
        assert_eq!((answers.get(first_context), answers.get(stream)), (Some([0; 4]), Some([7; 4])));
        assert_eq!(answers.get(about(2, 21)), None);

        answers.keep(Poll::SetContext, second_context, [0; 4], 5);
        assert_eq!((answers.get(first_context), answers.get(stream)), (None, None));
        answers.keep(Poll::IsDone, stream, [0; 4], 6);
        assert_eq!(answers.get(second_context), None);
    }

    #[test]
    fn polls_are_known_by_name_and_number() {
        for name in ["cuCtxSetCurrent", "cuStreamIsCapturing_ptsz", "cuStreamQuery", "cuEventQuery"] {
            let poll = Poll::named(name.as_bytes()).unwrap();
            assert_eq!(Poll::numbered(poll as u32), Some(poll));
        }
        assert_eq!((Poll::named(b"cuStreamSynchronize"), Poll::numbered(0)), (None, None));
        assert_eq!(Poll::named(b"cuCtxGetCurrent"), None);
    }
}
