//! The HTTP endpoint for Prometheus. It runs on its own thread in the agent's process, and queries the
//! agent as an ordinary client.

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
use crate::runtime;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// How long a scraper may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a whole connection may last, including reading the response.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
/// An instance that takes longer to answer counts as down.
const INSTANCE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a page is reused, so that scrapers cannot keep the leader busy.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);

struct PageCache {
    client: Client,
    last: Option<(Instant, Arc<str>)>,
}

/// Binds the endpoint's port.
pub fn listen(address: SocketAddr) -> Outcome<TcpListener> {
    banyan_node::listen_tcp(address).cannot(format!("serve metrics on {address}"))
}

/// Starts the thread that serves metrics until the process exits. `socket` is the agent's socket.
pub fn serve(listener: TcpListener, socket: &Path) {
    let client = Client::new(socket);
    std::thread::spawn(move || {
        if let Err(error) = runtime::block_on(accept(listener, client)) {
            tracing::error!("cannot serve metrics: {error}");
        }
    });
}

async fn accept(listener: TcpListener, client: Client) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let cache = Arc::new(Mutex::new(PageCache { client, last: None }));
    let mut connections = JoinSet::new();
    loop {
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = connections.spawn(timeout(CONNECTION_TIMEOUT, answer(stream, cache.clone())))
            }
            // The process has probably run out of descriptors, so pause before trying again.
            Err(_) => tokio::time::sleep(CACHE_LIFETIME).await,
        }
    }
}

async fn answer(mut stream: TcpStream, cache: Arc<Mutex<PageCache>>) -> io::Result<()> {
    let request = timeout(REQUEST_TIMEOUT, read_request(&mut stream)).await??;
    let (method, target) = request.unwrap_or_default();
    let (status, body) = match (method.as_str(), target.split('?').next()) {
        ("GET" | "HEAD", Some("/metrics")) => ("200 OK", cache.lock().await.page().await),
        ("GET" | "HEAD", _) => ("404 Not Found", "see /metrics\n".into()),
        _ => ("400 Bad Request", "send GET /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await?;
    if method != "HEAD" {
        stream.write_all(body.as_bytes()).await?;
    }
    Ok(())
}

/// Returns the request's method and target, or `None` if it is malformed or too long.
async fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_REQUEST_BYTES && stream.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                let (method, target) = (request.method, request.path);
                return Ok(method.map(Into::into).zip(target.map(Into::into)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

impl PageCache {
    async fn page(&mut self) -> Arc<str> {
        if let Some((rendered_at, page)) = &self.last
            && rendered_at.elapsed() < CACHE_LIFETIME
        {
            return page.clone();
        }
        let page = match timeout(INSTANCE_TIMEOUT, exposition::gather(&mut self.client)).await {
            Ok(Ok(page)) => page,
            _ => exposition::instance_down_page(),
        };
        self.last.insert((Instant::now(), page.into())).1.clone()
    }
}
