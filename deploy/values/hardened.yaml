# Add this to the file for your platform, and set networkPolicy.apiServer. See docs/install.md.
authentication:
  metrics: true

networkPolicy:
  enabled: true

flowControl:
  enabled: true
