//! What a container has of one GPU: one share, or seldom several.
//!
//! An account's file is named `<GPU UUID>.<MiB>.<enforce or report>.<any name>`.

use alloc::format;
use alloc::vec::Vec;

use crate::account::Account;
use crate::system;

const TRIES_IN_A_RACE: usize = 4;
const LONGEST_PAUSE_MICROS: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// An allocation that does not fit is refused.
    Enforce,
    /// It is only counted.
    Report,
}

pub struct Share {
    pub uuid: u128,
    pub mode: Mode,
    accounts: Vec<Account>,
    /// What this process has entered in the accounts.
    held: u64,
    /// The most that it could hold, when it last looked.
    pub last_ceiling: u64,
}

/// Reads a UUID as NVML writes it.
pub fn parse_uuid(text: &str) -> Option<u128> {
    u128::from_str_radix(&text.strip_prefix("GPU-")?.replace('-', ""), 16).ok()
}

fn parse_name(name: &str) -> Option<(u128, u64, Mode)> {
    let mut words = name.split('.');
    let uuid = parse_uuid(words.next()?)?;
    let mib: u32 = words.next()?.parse().ok()?;
    let mode = match words.next()? {
        "enforce" => Mode::Enforce,
        "report" => Mode::Report,
        _ => return None,
    };
    Some((uuid, u64::from(mib) << 20, mode))
}

/// Whether the container has any share. A pod that lends or borrows a whole GPU has none.
pub fn exist() -> bool {
    system::beside_this_library("accounts").and_then(|folder| system::names_in(&folder)).is_some()
}

/// The container's shares, one for each GPU.
pub fn read_all() -> Vec<Share> {
    let mut shares: Vec<Share> = Vec::new();
    let Some(names) = system::beside_this_library("accounts").and_then(|folder| system::names_in(&folder)) else {
        return shares;
    };
    for name in names.iter().filter(|name| !name.starts_with('.')) {
        let Some(((uuid, size, mode), path)) =
            parse_name(name).zip(system::beside_this_library(&format!("accounts/{name}")))
        else {
            system::warn(format_args!("{name} is not the name of a GPU share's account"));
            continue;
        };
        let account = Account::open(&path, size);
        match shares.iter_mut().find(|share| share.uuid == uuid) {
            Some(share) => share.accounts.push(account),
            None => shares.push(Share { uuid, mode, accounts: alloc::vec![account], held: 0, last_ceiling: 0 }),
        }
    }
    shares
}

/// For the fuzzer: how much is left of the account that has this name and this file, after taking half of that.
#[cfg(not(panic = "abort"))]
pub fn room_in_account(name: &str, path: &core::ffi::CStr) -> Option<u64> {
    let (uuid, size, mode) = parse_name(name)?;
    let mut share = Share { uuid, mode, accounts: alloc::vec![Account::open(path, size)], held: 0, last_ceiling: 0 };
    let half = share.ceiling() / 2;
    assert!(half <= size / 2 && share.try_to_hold(half));
    let room = share.ceiling() - half;
    for account in share.accounts {
        account.close();
    }
    Some(room)
}

impl Share {
    pub fn size(&self) -> u64 {
        self.accounts.iter().map(|account| account.size).sum()
    }

    /// The most that this process can hold beside the others.
    pub fn ceiling(&mut self) -> u64 {
        let room = |account: &mut Account| account.size.saturating_sub(account.held_by_others());
        self.last_ceiling = self.accounts.iter_mut().map(room).sum();
        self.last_ceiling
    }

    /// Enters that this process holds so many bytes, whether or not they fit. It fills one account after another.
    pub fn hold(&mut self, bytes: u64) {
        if bytes == core::mem::replace(&mut self.held, bytes) {
            return;
        }
        let Some((last, first)) = self.accounts.split_last_mut() else { return };
        let mut left = bytes;
        for account in first {
            let part = left.min(account.size.saturating_sub(account.held_by_others()));
            account.hold(part);
            left -= part;
        }
        last.hold(left);
    }

    /// As [`Share::hold`], unless the bytes are more than before and do not fit.
    ///
    /// A process enters its part and then looks again, so two that race for the last room cannot both get it.
    pub fn try_to_hold(&mut self, bytes: u64) -> bool {
        let before = self.held;
        if bytes <= before || self.mode == Mode::Report {
            self.hold(bytes);
            return true;
        }
        for _ in 0..TRIES_IN_A_RACE {
            if bytes > self.ceiling() {
                return false;
            }
            self.hold(bytes);
            if bytes <= self.ceiling() {
                return true;
            }
            self.hold(before);
            system::sleep_micros(system::jitter() % LONGEST_PAUSE_MICROS);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_says_what_the_share_is() {
        let name = "GPU-00000000-0000-0000-0001-0000000000ff.10240.report.claim-0";
        assert_eq!(parse_name(name), Some((1 << 48 | 0xff, 10 << 30, Mode::Report)));
        for bad in ["", "GPU-ff", "GPU-ff.1", "GPU-ff.-1.enforce", "GPU-fg.1.enforce", "MIG-ff.1.enforce", "GPU-ff.1.x"]
        {
            assert_eq!(parse_name(bad), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn any_name_is_read_or_refused(name in "(GPU-)?[0-9a-g-]{0,40}\\.[0-9]{0,12}\\.(enforce|report|\\PC{0,5})") {
            prop_assert!(parse_name(&name).is_none_or(|(_, size, _)| size % (1 << 20) == 0));
        }
    }
}
