//! GpuBudgets. This is Tessera's own rule: it keeps a pod off the models of GPU that its team may have no more of.

use tessera_allocator::Footprint;

use super::{Block, Context};
use crate::cache::budgets::amount;
use crate::cache::nodes::NodeInfo;
use crate::snapshot::Excess;

/// The models that the pod may not have, by position.
#[derive(Default)]
pub struct Barred<'a>(Vec<(u32, Excess<'a>)>);

impl<'a> Barred<'a> {
    /// Fails if that is every model that could serve the pod.
    pub fn new(context: Context<'a>, footprints: &[Footprint]) -> Result<Barred<'a>, Block<'a>> {
        let accounts = &context.pods.accounts;
        if !accounts.are_kept() {
            return Ok(Barred::default());
        }
        let key = context.pod.key();
        let promised = context.pods.promised_to_others(key);
        let barred = Vec::from_iter(footprints.iter().filter_map(|footprint| {
            let charge = accounts.charge(key.namespace(), &footprint.model, amount(footprint.gpus))?;
            Some((accounts.model(&footprint.model)?, accounts.check(charge, &promised).err()?))
        }));
        match barred.iter().map(|(_, excess)| *excess).max_by_key(Excess::can_pass) {
            Some(excess) if barred.len() == footprints.len() => Err(Block::OverBudget(excess)),
            _ => Ok(Barred(barred)),
        }
    }

    pub fn check(&self, context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
        let is_on_node = |model: u32| context.pods.models_on(&node.name).iter().any(|(own, _)| *own == model);
        match self.0.iter().find(|(model, _)| is_on_node(*model)) {
            Some((_, excess)) => Err(Block::OverBudget(*excess)),
            None => Ok(()),
        }
    }
}
