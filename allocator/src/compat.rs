//! The names that released items had. Nothing in Tessera uses them.

#[deprecated(note = "it is now called PodRequest")]
pub type Demand = crate::PodRequest;
#[deprecated(note = "it is now called PlacementOptions")]
pub type Leeway = crate::PlacementOptions;
#[deprecated(note = "it is now called CompiledClaim")]
pub type Need = crate::CompiledClaim;
#[deprecated(note = "it is now called Reservation")]
pub type Saving = crate::Reservation;
