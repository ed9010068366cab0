//! What all of refrain's HTTP clients have in common.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{TlsConfig, TlsConfigBuilder};
use ureq::typestate::AgentScope;

pub(crate) fn tls() -> TlsConfigBuilder {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder().unversioned_rustls_crypto_provider(crypto)
}

/// A server may stay silent for as long as `patience`.
pub(crate) fn client(tls: TlsConfigBuilder, patience: Duration) -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("refrain/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience))
        .timeout_per_write(Some(patience))
}
