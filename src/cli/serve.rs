//! `refrain serve`.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use refrain::Result;
use refrain::data::Source;
use refrain::serve::{ServeOptions, Server};

use super::flags::{DeviceFlags, explain_fallback};
use super::output::{note, on_one_line, print};

#[derive(clap::Args)]
pub struct Args {
    /// Runs, finished searches or vector files
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The port; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().address.port())]
    port: u16,
    /// The address to listen on; 0.0.0.0 lets in other machines, without a password
    #[arg(long, value_name = "ADDRESS", default_value_t = ServeOptions::default().address.ip())]
    host: IpAddr,
    /// The most requests that may be waiting or under way; others are refused at once
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().queue)]
    queue: usize,
    /// Where the classifiers' vector file is now, if it has moved
    #[arg(long, value_name = "FILE")]
    vectors: Option<OsString>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Result<()> {
    args.device.threads.start_pool_for_other_threads()?;
    let (address, vectors) = ((args.host, args.port).into(), args.vectors.clone().map(Source::from));
    let server =
        Server::open(&args.runs, &ServeOptions { address, queue: args.queue, vectors, device: args.device.options() })?;
    server.models().filter_map(|(_, device)| device).take(1).for_each(explain_fallback);
    for (name, device) in server.models() {
        note(format_args!("serving {} on {}", on_one_line(name), device.map_or("cpu".into(), |device| device.name())));
    }
    if !args.host.is_loopback() {
        note("warning: anyone who can reach this machine can use these models");
    }
    print(format_args!("http://{}", server.address()))?;
    server.run()
}
