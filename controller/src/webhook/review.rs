//! The parts of an AdmissionReview that the webhooks use.
//!
//! `kube::core::admission` reads both objects as one typed resource. These take a pod as the JSON that a patch applies
//! to, and read only the metadata of an old claim.

use axum::Json;
use json_patch::Patch;
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub struct Review<T, O = Old> {
    pub request: Request<T, O>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<T, O = Old> {
    uid: String,
    #[serde(default)]
    pub namespace: String,
    pub object: T,
    pub old_object: Option<O>,
    #[serde(default)]
    pub dry_run: bool,
    pub user_info: UserInfo,
}

#[derive(Deserialize)]
pub struct Old {
    pub metadata: ObjectMeta,
}

impl<T, O> Request<T, O> {
    fn answer(&self, mut response: Value, warnings: &[String]) -> Json<Value> {
        response["uid"] = self.uid.as_str().into();
        response["warnings"] = warnings.into();
        Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
    }

    /// Admits the object with these changes.
    pub fn allow(&self, patch: &Patch, warnings: &[String]) -> Json<Value> {
        if patch.is_empty() {
            return self.answer(json!({"allowed": true}), warnings);
        }
        let patch = ByteString(json!(patch).to_string().into_bytes());
        self.answer(json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}), warnings)
    }

    pub fn verdict(&self, verdict: Result<(), String>, warnings: &[String]) -> Json<Value> {
        match verdict {
            Ok(()) => self.allow(&Patch::default(), warnings),
            Err(message) => {
                self.answer(json!({"allowed": false, "status": {"code": 403, "message": message}}), warnings)
            }
        }
    }
}
