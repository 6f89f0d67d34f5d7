//! Takes up `kubectl gpu suspend` and `resume`. Each command is answered with an event, for which that program waits.

use std::time::Instant;

use tessera_api::lending::{Command, Standing};
use tessera_api::names::{ANNOTATION_SUSPEND_AFTER, EVENT_REFUSED, EVENT_RESTORED};
use tessera_lending::{Intent, Wish};

use super::Lender;
use super::assess::Assessment;
use super::snapshot::{Member, Snapshot};
use crate::record::{Lending, Record};

fn read(record: &Record, lending: &Lending, text: &str) -> Result<Command, String> {
    match Command::parse(text)? {
        _ if record.is_guest() => {
            Err("it is a guest, which leaves and goes on as its GPU's owner comes and goes".into())
        }
        Command::Suspend if !lending.terms.offers_gpu() => {
            Err(format!("it has not agreed to be suspended; create it with the annotation {ANNOTATION_SUSPEND_AFTER}"))
        }
        command => Ok(command),
    }
}

impl Lender {
    fn refuse_command(&self, record: &Record, reason: &str) {
        self.plugin.events.record_warning(
            record,
            EVENT_REFUSED,
            &format!("The command was not carried out: {reason}."),
        );
    }

    pub(super) fn take_up_commands(&mut self) -> anyhow::Result<()> {
        for record in self.plugin.records.all() {
            let Some(lending) = &record.lending else { continue };
            if lending.command == lending.terms.command
                || record.releasing
                || record.held_on(&self.gpu).next().is_none()
            {
                continue;
            }
            let text = lending.terms.command.clone();
            let command = text.as_deref().map(|text| read(&record, lending, text));
            match &command {
                Some(Ok(Command::Resume)) => {
                    self.tracked(&record.uid).watched_from = Instant::now();
                    if lending.intent == Intent::Present {
                        self.plugin.events.record_normal(&record, EVENT_RESTORED, "The pod has its GPU.");
                    }
                }
                // If it is suspended already, it is told so again.
                Some(Ok(_)) => self.tracked(&record.uid).standing = Some(Standing::Suspending),
                Some(Err(reason)) => self.refuse_command(&record, reason),
                None => {}
            }
            self.plugin.records.change_lending(&record.uid, |lending| {
                lending.command = text;
                if let Some(Ok(command)) = command {
                    lending.is_told_to_suspend = command == Command::Suspend;
                    if command == Command::Resume && lending.intent != Intent::Present {
                        lending.intent = Intent::Returning;
                    }
                }
            })?;
        }
        Ok(())
    }

    /// A command to suspend that cannot be carried out now must not take effect hours later. Returns whether there was one.
    pub(super) fn drop_futile_commands(
        &mut self,
        snapshot: &Snapshot,
        assessment: &Assessment,
    ) -> anyhow::Result<bool> {
        let is_futile = |owner: &&Member| {
            let Lending { is_told_to_suspend, intent, .. } = owner.lending;
            is_told_to_suspend && intent == Intent::Present && assessment.situation.wish != Wish::Suspend
        };
        let Some(owner) = snapshot.owners.iter().find(is_futile) else { return Ok(false) };
        let hindrance = assessment.hindrances.get(&owner.record.uid);
        self.refuse_command(&owner.record, hindrance.map_or("it or another pod is using the GPU", String::as_str));
        self.plugin.records.change_lending(&owner.record.uid, |lending| lending.is_told_to_suspend = false)?;
        Ok(true)
    }
}
