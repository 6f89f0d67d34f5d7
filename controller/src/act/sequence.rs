//! Lets the pods of one sequence take their last step in the order in which they were placed.

use std::collections::HashMap;
use std::convert::Infallible;

use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{Receiver, Sender, channel};

/// A place in a sequence. The next one's turn comes when this is dropped. The default is in no sequence.
#[derive(Default)]
pub struct Place {
    ahead: Option<Receiver<Infallible>>,
    _closes_when_dropped: Option<Sender<Infallible>>,
}

impl Place {
    /// Returns once the place ahead has been given up.
    pub async fn wait(&mut self) {
        if let Some(ahead) = &mut self.ahead {
            let Err(_given_up) = ahead.await;
        }
        self.ahead = None;
    }
}

/// The last place of each sequence.
#[derive(Default)]
pub struct Sequences(HashMap<u64, Receiver<Infallible>>);

impl Sequences {
    pub fn join(&mut self, sequence: Option<u64>) -> Place {
        let Some(sequence) = sequence else { return Place::default() };
        self.0.retain(|_, last| last.try_recv() == Err(TryRecvError::Empty));
        let (sender, receiver) = channel();
        Place { ahead: self.0.insert(sequence, receiver), _closes_when_dropped: Some(sender) }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn has_its_turn(place: &mut Place) -> bool {
        place.wait().now_or_never().is_some()
    }

    #[test]
    fn a_place_waits_only_for_its_own_sequence() {
        let mut sequences = Sequences::default();
        let [mut first, mut other, mut second, mut third, mut free] =
            [Some(1), Some(2), Some(1), Some(1), None].map(|sequence| sequences.join(sequence));
        assert!(has_its_turn(&mut first) && has_its_turn(&mut other) && has_its_turn(&mut free));
        assert!(!has_its_turn(&mut second));
        drop(first);
        assert!(has_its_turn(&mut second) && !has_its_turn(&mut third));
        drop((second, third, other));
        assert!(has_its_turn(&mut sequences.join(Some(1))));
        assert_eq!(sequences.0.len(), 1);
    }
}
