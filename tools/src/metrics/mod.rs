//! The endpoint for Prometheus. It is a client of its agent, on a thread of its own.

mod exposition;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_api::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::failure::{Context, Outcome};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// How long a scraper has to ask, and to read the answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
/// An instance that takes longer to answer counts as down.
const INSTANCE_TIMEOUT: Duration = Duration::from_secs(5);
/// An answer serves so long, so that scrapers cannot keep the leader busy.
const LIFETIME: Duration = Duration::from_secs(1);

struct Source {
    client: Client,
    last: Option<(Instant, Arc<str>)>,
}

pub fn listen(address: SocketAddr) -> Outcome<TcpListener> {
    banyan_node::driver::listen_tcp(address).cannot(format!("serve metrics on {address}"))
}

/// Serves for as long as the process lasts.
pub fn serve(listener: TcpListener, socket: &Path) {
    let client = Client::new(socket);
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        if let Err(error) = runtime.and_then(|it| it.block_on(accept(listener, client))) {
            tracing::error!("cannot serve metrics: {error}");
        }
    });
}

async fn accept(listener: TcpListener, client: Client) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let source = Arc::new(Mutex::new(Source { client, last: None }));
    let mut connections = JoinSet::new();
    loop {
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = connections.spawn(timeout(CONNECTION_TIMEOUT, answer(stream, source.clone())))
            }
            // Descriptors have run out.
            Err(_) => tokio::time::sleep(LIFETIME).await,
        }
    }
}

async fn answer(mut stream: TcpStream, source: Arc<Mutex<Source>>) -> io::Result<()> {
    let request = timeout(REQUEST_TIMEOUT, read_request(&mut stream)).await??;
    let (method, target) = request.unwrap_or_default();
    let (status, body) = match (method.as_str(), target.split('?').next()) {
        ("GET" | "HEAD", Some("/metrics")) => ("200 OK", source.lock().await.page().await),
        ("GET" | "HEAD", _) => ("404 Not Found", "see /metrics\n".into()),
        _ => ("400 Bad Request", "send GET /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await?;
    stream
        .write_all(if method == "HEAD" {
            &[]
        } else {
            body.as_bytes()
        })
        .await
}

/// The method and the target, unless the request is malformed or too long.
async fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_REQUEST_BYTES && stream.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                return Ok(request
                    .method
                    .map(Into::into)
                    .zip(request.path.map(Into::into)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

impl Source {
    async fn page(&mut self) -> Arc<str> {
        if let Some((_, page)) = self.last.as_ref().filter(|(at, _)| at.elapsed() < LIFETIME) {
            return page.clone();
        }
        let page = timeout(INSTANCE_TIMEOUT, exposition::gather(&mut self.client)).await;
        let page = page
            .ok()
            .and_then(Result::ok)
            .unwrap_or_else(exposition::of_silence);
        self.last.insert((Instant::now(), page.into())).1.clone()
    }
}
