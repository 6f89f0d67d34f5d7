//! Makes and removes the Leases that show reservations.

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, PostParams};
use tessera_scheduler::ReservationRecord;

use crate::Controller;
use crate::request::{self, bounded, unless_gone};

pub async fn create(controller: &Controller, record: &ReservationRecord) -> request::Result<()> {
    bounded(controller.own().create(&PostParams::default(), &record.lease())).await?;
    Ok(())
}

pub async fn delete(controller: &Controller, name: &str) -> request::Result<()> {
    unless_gone(bounded(controller.own::<Lease>().delete(name, &DeleteParams::default())).await)
}
