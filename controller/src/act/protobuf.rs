//! Changes a claim's metadata without touching a byte of its spec.
//!
//! The API server stores a config's `parameters` as the bytes that it was sent. It spells them anew when it applies a
//! patch or answers in JSON, and then refuses the write because the spec has changed. Protobuf carries the bytes as
//! they are. It also merges messages that follow each other, so the change is appended and the claim is never decoded.

use std::collections::BTreeMap;

use http::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use http_body_util::BodyExt;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{GetParams, PostParams};
use kube::core::{Request, Status};
use kube::{Client, Resource};
use prost::Message;
use serde::Serialize;
use tessera_api::names::CONTROLLER;
use tessera_scheduler::{Key, Version};

const PROTOBUF: HeaderValue = HeaderValue::from_static("application/vnd.kubernetes.protobuf");
const MAGIC: &[u8] = b"k8s\0";

/// The fields of `ObjectMeta` that the controller writes. It reads the same as a patch and as protobuf: the first two
/// are a precondition, and the others are added to what the object has.
#[derive(Clone, PartialEq, Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(btree_map = "string, string", tag = "12")]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[prost(string, repeated, tag = "14")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub finalizers: Vec<String>,
}

impl Metadata {
    /// Only the precondition.
    pub fn of(object: &Version) -> Metadata {
        Metadata { uid: object.uid.to_string(), resource_version: object.number.to_string(), ..Metadata::default() }
    }
}

/// Kubernetes' `runtime.Unknown`.
#[derive(Clone, PartialEq, Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "1")]
    type_meta: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    object: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct Change {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
}

/// `None` if `stored` is no object in Kubernetes' protobuf.
fn with_metadata(stored: &[u8], metadata: Metadata) -> Option<Vec<u8>> {
    let mut envelope = Envelope::decode(stored.strip_prefix(MAGIC)?).ok()?;
    envelope.object.extend(Change { metadata: Some(metadata) }.encode_to_vec());
    Some([MAGIC, &envelope.encode_to_vec()].concat())
}

pub async fn add_metadata(client: &Client, claim: &Key, metadata: Metadata) -> kube::Result<ResourceClaim> {
    let claims = Request::new(ResourceClaim::url_path(&(), Some(claim.namespace())));
    let mut get = claims.get(claim.name(), &GetParams::default()).map_err(kube::Error::BuildRequest)?;
    get.headers_mut().insert(ACCEPT, PROTOBUF);
    let response = client.send(get.map(Into::into)).await?;
    let code = response.status();
    if !code.is_success() {
        let message = format!("reading it in protobuf: {code}");
        return Err(kube::Error::Api(Status::failure(&message, "").with_code(code.as_u16()).boxed()));
    }
    let stored = response.into_body().collect().await?.to_bytes();
    let changed = with_metadata(&stored, metadata)
        .ok_or_else(|| kube::Error::Service("the API server did not answer in protobuf".into()))?;

    let params = PostParams { field_manager: Some(CONTROLLER.into()), ..Default::default() };
    let mut put = claims.replace(claim.name(), &params, changed).map_err(kube::Error::BuildRequest)?;
    put.headers_mut().insert(CONTENT_TYPE, PROTOBUF);
    put.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/json"));
    client.request(put).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A claim as the API server knows it, with fields that the controller does not.
    #[derive(Clone, PartialEq, Message)]
    struct Claim {
        #[prost(message, required, tag = "1")]
        metadata: FullMetadata,
        #[prost(bytes = "vec", tag = "2")]
        spec: Vec<u8>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct FullMetadata {
        #[prost(string, tag = "1")]
        name: String,
        #[prost(string, tag = "5")]
        uid: String,
        #[prost(string, tag = "6")]
        resource_version: String,
        #[prost(btree_map = "string, string", tag = "12")]
        annotations: BTreeMap<String, String>,
        #[prost(string, repeated, tag = "14")]
        finalizers: Vec<String>,
        #[prost(string, tag = "99")]
        future: String,
    }

    #[test]
    fn only_the_metadata_changes_and_the_version_is_the_callers() {
        let metadata = FullMetadata {
            name: "claim".into(),
            uid: "uid".into(),
            resource_version: "8".into(),
            annotations: [("theirs".into(), "1".into()), ("fence".into(), "old".into())].into(),
            finalizers: vec!["theirs".into()],
            future: "kept".into(),
        };
        let mut claim = Claim { metadata, spec: br#"{"kind":"GpuShare","memory": "1Gi"}"#.into() };
        let envelope = Envelope { type_meta: b"\x12\x0dResourceClaim".into(), object: claim.encode_to_vec() };
        let added = Metadata {
            annotations: [("fence".into(), "new".into())].into(),
            finalizers: vec!["ours".into()],
            ..Metadata::of(&Version::new(Key::new("ns", "claim"), "uid".into(), 7))
        };

        let sent = with_metadata(&[MAGIC, &envelope.encode_to_vec()].concat(), added).unwrap();

        let sent = Envelope::decode(sent.strip_prefix(MAGIC).unwrap()).unwrap();
        claim.metadata.resource_version = "7".into();
        claim.metadata.annotations.insert("fence".into(), "new".into());
        claim.metadata.finalizers.push("ours".into());
        assert_eq!(Claim::decode(&sent.object[..]).unwrap(), claim);
        assert_eq!(sent.type_meta, envelope.type_meta);
    }

    #[test]
    fn an_answer_in_json_is_not_sent_back() {
        assert_eq!(with_metadata(br#"{"kind":"ResourceClaim"}"#, Metadata::default()), None);
    }
}
