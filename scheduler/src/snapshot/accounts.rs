//! Running totals of the GPUs that each team holds, and that pods outside every budget hold.

use std::sync::Arc;

use itertools::Itertools;

use crate::cache::budgets::{Amount, ONE_GPU, Team, Teams, in_gpus};

/// Models of GPU by position, one bit each. Those past the last bit share it.
type ModelSet = u128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    Team(u32),
    /// What pods outside every budget hold of the model at this position.
    Outside(u32),
}

/// What one device costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Charge {
    pub account: Account,
    pub amount: Amount,
}

/// Why an account cannot take more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excess<'a> {
    Limit {
        budget: &'a str,
        limit: Amount,
        used: Amount,
        wanted: Amount,
    },
    /// `unpromised` GPUs are guaranteed to nobody, and `left` of those are not held by pods outside every budget.
    Guarantees {
        unpromised: Amount,
        left: Amount,
        wanted: Amount,
    },
}

/// On what terms an account can take more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Unguaranteed,
    Guaranteed,
}

#[derive(Clone)]
struct Model {
    name: Arc<str>,
    /// The GPUs that can be used.
    capacity: Amount,
    outside: Amount,
}

#[derive(Clone, Default)]
pub struct Accounts {
    pub teams: Arc<Teams>,
    /// For each team.
    used: Vec<Amount>,
    counted: Vec<ModelSet>,
    models: Vec<Model>,
}

fn bit(model: u32) -> ModelSet {
    1 << model.min(ModelSet::BITS - 1)
}

impl Accounts {
    /// With nothing counted yet.
    pub fn new(teams: Teams) -> Accounts {
        let count = teams.all.len();
        Accounts { teams: Arc::new(teams), used: vec![0; count], counted: vec![0; count], models: Vec::new() }
    }

    /// Without a budget nothing is counted.
    pub fn are_kept(&self) -> bool {
        !self.used.is_empty()
    }

    pub fn team(&self, team: u32) -> &Team {
        &self.teams.all[team as usize]
    }

    pub fn used_by(&self, team: u32) -> Amount {
        self.used[team as usize]
    }

    /// What the team holds beyond its guarantee. It is negative for a team that holds less.
    pub fn borrowed_by(&self, team: u32) -> Amount {
        self.used_by(team) - self.team(team).guaranteed
    }

    pub fn all_teams(&self) -> std::ops::Range<u32> {
        0..self.used.len() as u32
    }

    /// What the team has borrowed for its size, in millionths. The least goes first.
    pub fn debt_of(&self, team: u32) -> i64 {
        (1e6 * self.borrowed_by(team) as f64 / self.team(team).guaranteed.max(ONE_GPU / 100) as f64) as i64
    }

    pub fn model(&self, name: &str) -> Option<u32> {
        self.models.iter().position(|model| &*model.name == name).map(|position| position as u32)
    }

    /// The position of a model, which it keeps.
    pub fn add_model(&mut self, name: &str) -> u32 {
        self.model(name).unwrap_or_else(|| {
            let position = self.models.len() as u32;
            self.models.push(Model { name: name.into(), capacity: 0, outside: 0 });
            for (team, counted) in self.teams.all.iter().zip(&mut self.counted) {
                if team.models.as_ref().is_none_or(|models| models.matches(name)) {
                    *counted |= bit(position);
                }
            }
            position
        })
    }

    pub fn add_capacity(&mut self, model: u32, amount: Amount) {
        self.models[model as usize].capacity += amount;
    }

    /// Whether both teams count some model. Any does while no model is known and neither names one.
    pub fn count_same_model(&self, team: u32, other: u32) -> bool {
        self.counted[team as usize] & self.counted[other as usize] != 0
            || self.team(team).models == self.team(other).models
    }

    pub fn counts_any_model(&self, team: u32) -> bool {
        self.counted[team as usize] != 0 || self.team(team).models.is_none()
    }

    fn account_of(&self, namespace: &str, model: u32) -> Account {
        let mut selecting = self.teams.selecting(namespace).iter();
        let team = selecting.find(|team| self.counted[**team as usize] & bit(model) != 0);
        team.map_or(Account::Outside(model), |team| Account::Team(*team))
    }

    /// Each namespace and model whose GPUs a team counts, with that team.
    pub fn counting_teams(&self) -> Vec<(&str, &str, &Team)> {
        let mut all = Vec::new();
        for namespace in self.teams.by_namespace.keys() {
            for (position, model) in (0..).zip(&self.models) {
                if let Account::Team(team) = self.account_of(namespace, position) {
                    all.push((namespace.as_str(), &*model.name, self.team(team)));
                }
            }
        }
        all
    }

    /// What this much of a model costs a namespace. `None` if no accounts are kept.
    pub fn charge(&self, namespace: &str, model: &str, amount: Amount) -> Option<Charge> {
        Some(Charge { account: self.account_of(namespace, self.model(model)?), amount })
    }

    /// Adds a charge to its account, or takes it away if `sign` is -1.
    pub fn count(&mut self, charge: Charge, sign: Amount) {
        match charge.account {
            Account::Team(team) => self.used[team as usize] += sign * charge.amount,
            Account::Outside(model) => self.models[model as usize].outside += sign * charge.amount,
        }
    }

    fn sum(&self, pool: ModelSet, of: impl Fn(&Model) -> Amount) -> Amount {
        (0..).zip(&self.models).filter(|(position, _)| pool & bit(*position) != 0).map(|(_, model)| of(model)).sum()
    }

    /// What is guaranteed to the teams that count no model outside the pool.
    fn guaranteed_in(&self, pool: ModelSet) -> Amount {
        let teams = self.teams.all.iter().zip(&self.counted);
        teams.filter(|(_, counted)| **counted != 0 && **counted & !pool == 0).map(|(team, _)| team.guaranteed).sum()
    }

    /// The sets of models that guarantees compete for, among those that have one of `models`.
    fn pools_with(&self, models: ModelSet) -> impl Iterator<Item = ModelSet> {
        self.counted.iter().copied().chain([ModelSet::MAX]).filter(move |pool| pool & models != 0).unique()
    }

    /// What is guaranteed and what there is, if the team's guarantee competes with more than the cluster can use.
    pub fn overcommitment(&self, team: u32) -> Option<(Amount, Amount)> {
        let pools = self.pools_with(self.counted[team as usize]);
        let mut figures = pools.map(|pool| (self.guaranteed_in(pool), self.sum(pool, |model| model.capacity)));
        figures.find(|(guaranteed, capacity)| guaranteed > capacity && self.team(team).guaranteed > 0)
    }

    fn check_outside(&self, model: u32, wanted: Amount, beside: &[Charge]) -> Result<Standing, Excess<'_>> {
        for pool in self.pools_with(bit(model)) {
            let guaranteed = self.guaranteed_in(pool);
            let unpromised = (self.sum(pool, |model| model.capacity) - guaranteed).max(0);
            let is_in_pool =
                |charge: &&Charge| matches!(charge.account, Account::Outside(other) if pool & bit(other) != 0);
            let coming: Amount = beside.iter().filter(is_in_pool).map(|charge| charge.amount).sum();
            let left = (unpromised - self.sum(pool, |model| model.outside) - coming).max(0);
            if guaranteed > 0 && wanted > left {
                return Err(Excess::Guarantees { unpromised, left, wanted });
            }
        }
        Ok(Standing::Unguaranteed)
    }

    /// Whether an account can take a charge, if the charges in `beside` are made too.
    pub fn check(&self, charge: Charge, beside: &[Charge]) -> Result<Standing, Excess<'_>> {
        let wanted = charge.amount;
        let position = match charge.account {
            Account::Team(position) => position,
            Account::Outside(model) => return self.check_outside(model, wanted, beside),
        };
        let team = self.team(position);
        let coming = beside.iter().filter(|other| other.account == charge.account).map(|other| other.amount);
        let used = self.used_by(position) + coming.sum::<Amount>();
        match team.limit {
            Some(limit) if used + wanted > limit => Err(Excess::Limit { budget: &team.name, limit, used, wanted }),
            _ if used + wanted <= team.guaranteed => Ok(Standing::Guaranteed),
            _ => Ok(Standing::Unguaranteed),
        }
    }

    /// The same for all devices of a pod. The least standing counts.
    pub fn check_all(&self, charges: &[Charge], beside: &[Charge]) -> Result<Standing, Excess<'_>> {
        let mut beside = beside.to_vec();
        let mut least = if charges.is_empty() { Standing::Unguaranteed } else { Standing::Guaranteed };
        for account in charges.iter().map(|charge| charge.account).unique() {
            let amount = charges.iter().filter(|charge| charge.account == account).map(|charge| charge.amount).sum();
            least = least.min(self.check(Charge { account, amount }, &beside)?);
            beside.push(Charge { account, amount });
        }
        Ok(least)
    }
}

impl Excess<'_> {
    /// Whether the end of other pods can remove it.
    pub fn can_pass(&self) -> bool {
        match *self {
            Excess::Limit { limit, wanted, .. } => wanted <= limit,
            Excess::Guarantees { unpromised, wanted, .. } => wanted <= unpromised,
        }
    }
}

impl std::fmt::Display for Excess<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Excess::Limit { budget, limit, used, wanted } => write!(
                f,
                "GpuBudget {budget} has a limit of {}, with {} in use, and this takes {} more",
                in_gpus(limit),
                in_gpus(used),
                in_gpus(wanted)
            ),
            Excess::Guarantees { unpromised, left, wanted } => write!(
                f,
                "no GpuBudget covers the namespace, so it gets only GPUs that are guaranteed to nobody; {} of {} such \
                 are left, and this takes {}",
                in_gpus(left),
                in_gpus(unpromised),
                in_gpus(wanted)
            ),
        }
    }
}
