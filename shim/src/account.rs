//! One share's account, on which all of its processes draw.
//!
//! The account is an empty file that is never read or written. Each process takes a slot, which is a range of offsets,
//! and keeps a read lock on as many bytes of it as it holds on the GPU, and one more. So the kernel gives a process's part
//! back when it ends, the file's content cannot be damaged, and no process ever waits for another.
//!
//! Containers with different versions of this library can draw on one account, so this layout must not change.

use alloc::vec;
use core::ffi::{CStr, c_int, c_short};
use core::ops::Range;

use crate::system;

/// More bytes than any GPU has.
const SLOT_SIZE: i64 = 1 << 42;
const SLOTS: i64 = 1 << 20;
const TRIES_FOR_A_SLOT: usize = 16;

pub struct Account {
    pub size: u64,
    /// `None` if the file cannot be used. The process then has the whole share to itself, as far as it can tell.
    file: Option<c_int>,
    /// The same, even if it cannot be used.
    #[cfg(not(panic = "abort"))]
    opened: c_int,
    /// Where this process's slot starts, once it has one.
    slot: Option<i64>,
    held: u64,
}

impl Account {
    /// The file is never closed, since closing any descriptor of it would drop the process's locks.
    pub fn open(path: &CStr, size: u64) -> Account {
        // SAFETY: the path is a terminated string.
        let file = unsafe { libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK) };
        let mut account = Account {
            size,
            file: Some(file),
            #[cfg(not(panic = "abort"))]
            opened: file,
            slot: None,
            held: 0,
        };
        if file < 0 {
            account.give_up();
        }
        account
    }

    /// For the fuzzer, which opens millions.
    #[cfg(not(panic = "abort"))]
    pub fn close(self) {
        // SAFETY: nothing else has this descriptor.
        unsafe { libc::close(self.opened) };
    }

    fn give_up(&mut self) {
        if self.file.take().is_some() {
            system::warn(format_args!("the GPU share's account cannot be used, so only this process is counted"));
        }
    }

    fn control(&mut self, command: c_int, kind: c_int, range: Range<i64>) -> Option<libc::flock> {
        let mut lock = libc::flock {
            l_type: kind as c_short,
            l_whence: libc::SEEK_SET as c_short,
            l_start: range.start,
            l_len: range.end - range.start,
            l_pid: 0,
        };
        // SAFETY: the commands that are used here take a pointer to this structure, which outlives the call.
        if unsafe { libc::fcntl(self.file?, command, &raw mut lock) } != 0 {
            self.give_up();
            return None;
        }
        Some(lock)
    }

    /// Any one lock that another process has in the range.
    fn lock_of_another(&mut self, range: Range<i64>) -> Option<libc::flock> {
        self.control(libc::F_GETLK, libc::F_WRLCK, range).filter(|lock| c_int::from(lock.l_type) != libc::F_UNLCK)
    }

    /// The bytes that the share's other processes hold.
    pub fn held_by_others(&mut self) -> u64 {
        let mut sum: u64 = 0;
        let mut unsearched = vec![];
        let mut next = Some(0..SLOTS);
        while let Some(slots) = next {
            if !slots.is_empty()
                && let Some(lock) = self.lock_of_another(slots.start * SLOT_SIZE..slots.end * SLOT_SIZE)
            {
                if lock.l_start % SLOT_SIZE != 0 || !(1..SLOT_SIZE).contains(&lock.l_len) {
                    self.give_up();
                    return 0;
                }
                let slot = lock.l_start / SLOT_SIZE;
                sum = sum.saturating_add(lock.l_len as u64 - 1);
                unsearched.extend([slots.start..slot, slot + 1..slots.end]);
            }
            next = unsearched.pop();
        }
        sum
    }

    /// Read locks do not exclude each other, so a slot is taken first, and then checked for a second taker.
    fn take_slot(&mut self) -> Option<i64> {
        for _ in 0..TRIES_FOR_A_SLOT {
            let start = i64::from(system::jitter()) % SLOTS * SLOT_SIZE;
            self.control(libc::F_SETLK, libc::F_RDLCK, start..start + 1)?;
            if self.lock_of_another(start..start + 1).is_none() {
                return Some(start);
            }
            self.control(libc::F_SETLK, libc::F_UNLCK, start..start + 1)?;
        }
        self.give_up();
        None
    }

    /// Shows the other processes that this one holds so many bytes.
    pub fn hold(&mut self, bytes: u64) {
        let before = core::mem::replace(&mut self.held, bytes);
        if bytes == before {
            return;
        }
        self.slot = self.slot.or_else(|| self.take_slot());
        let Some(start) = self.slot else { return };
        let end = start + 1 + bytes.min(SLOT_SIZE as u64 - 2) as i64;
        if bytes > before {
            self.control(libc::F_SETLK, libc::F_RDLCK, start..end);
        } else {
            self.control(libc::F_SETLK, libc::F_UNLCK, end..start + SLOT_SIZE);
        }
    }
}
