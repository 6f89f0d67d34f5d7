//! The claim templates that Tessera makes itself, for a request in one line and for old resource names.
//!
//! A template's name says all that it asks for. So a pod's spec, which cannot change, is enough to make the template
//! and to charge a quota. Each template has exactly one name.
//!
//! | Asks for | Name, after `tessera-translated.` |
//! |---|---|
//! | What an old resource name can | As in [`Ask::template_name`]: `gpu.x2`, `share-25percent-0.x1` |
//! | A share in hundredths of a percent | `share-1250bp-0.x1` |
//! | A GPU for passthrough | `vfio.x1` |
//! | Any of those, of some models only | `gpu.x2.on-h100.or-h200` |
//! | The same, with any other [`Narrowing`] | `gpu.x2.not-t4.off-8993d9df-cdde` |

use crate::config::Memory;
use crate::legacy::{Amounts, Ask, Kind, TEMPLATE};
use crate::narrowing::Narrowing;

const PASSTHROUGH: &str = "vfio.x1";

/// What the claims of one template ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    devices: Devices,
    narrowing: Narrowing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Devices {
    ForContainers(Ask),
    Passthrough,
}

impl Devices {
    fn name(&self) -> String {
        match self {
            Devices::Passthrough => format!("{TEMPLATE}{PASSTHROUGH}"),
            Devices::ForContainers(Ask { kind: Kind::Share(Memory::BasisPoints(points), compute), count })
                if points % 100 != 0 =>
            {
                format!("{TEMPLATE}share-{points}bp-{compute}.x{count}")
            }
            Devices::ForContainers(ask) => ask.template_name(),
        }
    }

    fn of_name(name: &str) -> Option<Devices> {
        if let Some(ask) = Ask::of_template(name) {
            return Some(Devices::ForContainers(ask));
        }
        let name = name.strip_prefix(TEMPLATE)?;
        if name == PASSTHROUGH {
            return Some(Devices::Passthrough);
        }
        let points = name.strip_prefix("share-")?.strip_suffix("bp-0.x1")?.parse().ok()?;
        let ask = Ask { kind: Kind::Share(Memory::BasisPoints(points), 0), count: 1 };
        (1..10_000).contains(&points).then_some(Devices::ForContainers(ask))
    }
}

impl Template {
    pub(crate) fn of_ask(ask: Ask) -> Template {
        Template { devices: Devices::ForContainers(ask), narrowing: Narrowing::default() }
    }

    pub(crate) fn passthrough() -> Template {
        Template { devices: Devices::Passthrough, narrowing: Narrowing::default() }
    }

    /// The reverse of [`Template::name`].
    pub fn of_name(name: &str) -> Option<Template> {
        if !name.starts_with(TEMPLATE) {
            return None;
        }
        // The devices end with their count, and no part of a narrowing starts as that does.
        let count = name.rfind(".x")? + 1;
        let (devices, suffix) = name.split_at(name[count..].find('.').map_or(name.len(), |length| count + length));
        let template = Template { devices: Devices::of_name(devices)?, narrowing: Narrowing::of_suffix(suffix)? };
        (template.name() == name).then_some(template)
    }

    /// The name of the ResourceClaimTemplate.
    pub fn name(&self) -> String {
        self.devices.name() + &self.narrowing.suffix()
    }

    /// The same devices, on these GPUs only.
    #[must_use]
    pub fn narrowed(self, narrowing: Narrowing) -> Template {
        Template { narrowing, ..self }
    }

    /// The CEL expressions that keep its claims to the GPUs that it accepts.
    pub fn selectors(&self) -> Vec<String> {
        let is_whole = self.ask().is_none_or(|ask| ask.kind == Kind::Whole);
        self.narrowing.selectors(if is_whole { "uuid" } else { "parentUUID" })
    }

    /// Its devices, unless it asks for a GPU for passthrough.
    pub fn ask(&self) -> Option<&Ask> {
        match &self.devices {
            Devices::ForContainers(ask) => Some(ask),
            Devices::Passthrough => None,
        }
    }

    /// Adds what a quota on the old names is charged for one claim. A percentage is rounded up to a whole one, and
    /// passthrough counts as a whole GPU.
    pub fn charge(&self, amounts: &mut Amounts) {
        let mut ask = self.ask().cloned().unwrap_or(Ask { kind: Kind::Whole, count: 1 });
        if let Kind::Share(Memory::BasisPoints(points), _) = &mut ask.kind {
            *points = points.next_multiple_of(100);
        }
        ask.charge(amounts);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::size::Size;

    fn on(models: Option<&str>) -> Narrowing {
        Narrowing::of(&models.iter().map(|list| (crate::names::ANNOTATION_MODEL.into(), (*list).into())).collect())
            .unwrap()
    }

    #[test]
    fn a_name_says_the_size_and_the_models() {
        for (size, models, name) in [
            ("2", None, "gpu.x2"),
            ("25%", None, "share-25percent-0.x1"),
            ("12.5%", Some("L4"), "share-1250bp-0.x1.on-l4"),
            ("1g.10gb+me", Some("H200, A100 SXM4"), "mig-1g.10gb.me.x1.on-a100-sxm4.or-h200"),
            ("vfio", Some("x2"), "vfio.x1.on-x2"),
        ] {
            let template = Size::parse(size).unwrap().template().narrowed(on(models));
            assert_eq!(template.name(), format!("{TEMPLATE}{name}"));
            assert_eq!(Template::of_name(&template.name()), Some(template));
        }
    }

    #[test]
    fn released_names_keep_their_meaning() {
        for name in ["gpu.x32", "replica-4.x2", "share-3000mi-30.x1", "share-100percent-50.x2", "mig-1g.5gb.on-a.x1"] {
            let name = format!("{TEMPLATE}{name}");
            assert_eq!(Template::of_name(&name), Some(Template::of_ask(Ask::of_template(&name).unwrap())));
        }
    }

    #[test]
    fn the_longest_name_is_legal() {
        let models = Vec::from_iter((0..8).map(|number| format!("{number}{}", "a".repeat(15)))).join(",");
        let ask = Ask { kind: Kind::Slice(format!("1g.10gb.{}", "a".repeat(24))), count: 32 };
        let template = Template::of_ask(ask).narrowed(on(Some(&models)));
        assert!(template.name().len() <= 253);
        assert_eq!(Template::of_name(&template.name()), Some(template));
    }

    #[test]
    fn a_part_of_a_percent_is_charged_as_a_whole_one() {
        let mut amounts = Amounts::new();
        Size::parse("12.5%").unwrap().template().charge(&mut amounts);
        assert_eq!(amounts["nvidia.com/gpumem-percentage"], 13);
        assert_eq!(amounts["nvidia.com/gpu"], 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_template_has_one_name(name in "(gpu|vfio|share-[0-9]{1,3}0?0?bp-0)\\.x[12](\\.on-[abA-]{1,2}(\\.or-[ab ]{1,2})?)?") {
            let name = format!("{TEMPLATE}{name}");
            prop_assert!(Template::of_name(&name).is_none_or(|template| template.name() == name));
        }
    }
}
