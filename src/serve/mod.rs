//! A web page and a JSON API for trained models. One thread speaks HTTP, and each model has a thread of its own.
//!
//! ```no_run
//! use refrain::serve::{ServeOptions, Server};
//!
//! let server = Server::open(&["runs/classify-1".into()], &ServeOptions::default())?;
//! println!("http://{}", server.address());
//! server.run()?;
//! # Ok::<(), refrain::Error>(())
//! ```

mod admission;
mod api;
mod labelling;
mod models;
mod writing;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use axum::serve::ListenerExt;

use crate::backend::{Device, DeviceOptions};
use crate::data::Source;
use crate::error::{Error, Result, check_setting};
use models::Model;

/// Where and how to serve.
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// On a loopback address, requests that name another host are refused. Port 0 takes any free one.
    pub address: SocketAddr,
    /// The most requests that may be waiting or under way; others are refused at once.
    pub queue: usize,
    /// Where the classifiers' vector file is now, if it has moved.
    pub vectors: Option<Source>,
    /// Where the networks run.
    pub device: DeviceOptions,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, 8000).into(), queue: 256, vectors: None, device: Default::default() }
    }
}

/// Models that are loaded, and a port that is bound.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    queue: usize,
    models: Vec<Model>,
}

impl Server {
    /// Each of `runs` is a run, a finished search or a vector file.
    pub fn open(runs: &[PathBuf], options: &ServeOptions) -> Result<Self> {
        check_setting("the queue", options.queue, 1..=100_000)?;
        let bound = TcpListener::bind(options.address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(Error::io("listen on", options.address.to_string()))?;
        Ok(Self { listener, address, queue: options.queue, models: Model::open_all(runs, options)? })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Each model's name in the API, with the device of its network.
    pub fn models(&self) -> impl Iterator<Item = (&str, Option<&Device>)> {
        self.models.iter().map(|model| (&model.name[..], model.device.as_ref()))
    }

    /// Answers requests until the process ends.
    pub fn run(self) -> Result<()> {
        let Self { listener, address, queue, models } = self;
        let router = api::router(models, queue, address.ip().to_canonical().is_loopback());
        let serve = async {
            listener.set_nonblocking(true)?;
            // Streamed text comes in small pieces, which must not wait for each other.
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
            axum::serve(listener, router).await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.and_then(|runtime| runtime.block_on(serve)).map_err(Error::io("serve on", address.to_string()))
    }
}
