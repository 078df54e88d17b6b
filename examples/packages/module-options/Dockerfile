FROM busybox:1.37
COPY config.json /skyhook-package/
COPY skyhook_dir /skyhook-package/skyhook_dir
